"""The listening process. It is given samples, never a user's file, and ends when its parent hangs up."""

import contextlib
import os
import queue
import threading

from ..errors import UserError, gist
from ..utils.process import Channel, parent_channel
from .pieces import Job


def serve(channel: Channel) -> None:
    jobs: queue.SimpleQueue[Job] = queue.SimpleQueue()

    def receive() -> None:
        with contextlib.suppress(EOFError):
            while True:
                jobs.put(channel.read())
        os._exit(0)

    threading.Thread(target=receive, daemon=True).start()
    while job := jobs.get():
        try:
            from .whisper import transcribe  # here, so that a broken installation is reported as any failure is

            channel.send(transcribe(job, channel.send))
        except UserError as error:
            channel.send(error)
        except Exception as error:
            channel.send(UserError("{model} failed ({cause}).", model=job.model, cause=gist(error)))


if __name__ == "__main__":
    serve(parent_channel())
