"""The listening process. It is given samples, never a user's file."""

from ..side_process import Report, serve
from .pieces import Job, Piece


def work(job: Job, report: Report) -> Piece:
    from .whisper import transcribe  # here, so that a broken installation is reported as any failure is

    return transcribe(job, report)


if __name__ == "__main__":
    serve(work)
