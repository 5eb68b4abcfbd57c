"""What the commands share when they talk to a terminal: JSON, notes and progress."""

import contextlib
import json
import signal
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn
from rich.table import Column

from models import conversation
from models.errors import printable
from models.notes import Note, is_routine
from models.serving.manager import Manager
from models.tasks.pace import TaskProgress

out = Console(markup=False, highlight=False, emoji=False)
err = Console(markup=False, highlight=False, emoji=False, stderr=True, soft_wrap=True)
ECHO_SECONDS = 0.1  # a signal to the whole group comes a second time if a wrapper passes it on
LINE_SECONDS = 10.0  # between two lines in a log


def print_json(value: dict[str, Any]) -> None:
    json.dump(value, sys.stdout, indent=2)
    print()


def print_notes(notes: Iterable[Note], verbose: bool, console: Console = err) -> None:
    for note in notes:
        if verbose or not is_routine(note):
            console.print(printable(f"Note: {note}"), style="dim", soft_wrap=True)


def stop_on_sigterm(error: type[BaseException]) -> None:
    last = 0.0

    def stop(*_: object) -> None:
        nonlocal last
        last, before = time.monotonic(), last
        if last - before > ECHO_SECONDS:
            raise error

    signal.signal(signal.SIGTERM, stop)


def follow_loading(manager: Manager, loading: Future[None]) -> None:
    with err.status(conversation.Progress("start").text) as status:
        while not wait([loading], timeout=0.1).done:
            status.update(manager.progress.text)
    loading.result()


@contextlib.contextmanager
def progress_bar() -> Iterator[Callable[[TaskProgress], None]]:
    """Shows a task's progress on standard error: a bar on a terminal, and an occasional plain line in a log.

    Any thread may call the function that it gives, and `err` may be printed to meanwhile.
    """
    if not err.is_interactive:
        yield _plain_lines()
        return
    words = TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True))
    columns = SpinnerColumn(), BarColumn(bar_width=20), words
    with Progress(*columns, console=err, transient=True, redirect_stdout=False, refresh_per_second=4) as bar:
        line = bar.add_task("", total=1)

        def show(progress: TaskProgress) -> None:
            share = progress.done / progress.total if progress.total else 0
            bar.update(line, completed=min(share, 0.999), description=printable(progress.text))  # 1 ends the spinner

        yield show


def _plain_lines() -> Callable[[TaskProgress], None]:
    """A step's first line is printed at once, since the next may be long in coming."""
    due = 0.0
    last = ""
    steps: set[str] = set()

    def show(progress: TaskProgress) -> None:
        nonlocal due, last
        if progress.step.template not in steps or (time.monotonic() >= due and progress.text != last):
            steps.add(progress.step.template)
            due = time.monotonic() + LINE_SECONDS
            last = progress.text
            err.print(printable(last))

    return show
