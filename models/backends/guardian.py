"""The helper process that runs vLLM, and ends it, with all that it started, when our parent hangs up or is killed."""

import contextlib
import os
import signal
import subprocess
import threading

from ..process import GRACE_SECONDS, kill_descendants, on_hangup, report_to_parent

NOT_FOUND = 127  # as a shell exits


def run(command: list[str], env: dict[str, str]) -> int:
    """Reports each line that the program prints, and returns its exit status."""
    try:
        program = subprocess.Popen(
            command,
            env=env,
            start_new_session=True,
            errors="replace",
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
    except OSError as error:
        report_to_parent(f"{type(error).__name__}: {error}")
        return NOT_FOUND

    def relay() -> None:
        for line in program.stdout or ():
            report_to_parent(line.rstrip())

    def stop() -> None:
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(program.pid, signal.SIGTERM)
            program.wait(GRACE_SECONDS)
        kill_descendants(os.getpid())

    on_hangup(stop)
    reader = threading.Thread(target=relay, daemon=True)
    reader.start()
    status = program.wait()
    with contextlib.suppress(ProcessLookupError):
        os.killpg(program.pid, signal.SIGKILL)  # its workers would go on holding the cards
    reader.join(1)
    return status
