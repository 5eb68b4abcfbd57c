"""A task's progress on standard error: a bar on a terminal, and an occasional plain line in a log."""

import contextlib
import time
from collections.abc import Callable, Iterator

from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn
from rich.table import Column

from cli.terminal import err
from models.errors import printable
from models.tasks.pace import TaskProgress

LINE_SECONDS = 10.0  # between two lines in a log


@contextlib.contextmanager
def progress_bar() -> Iterator[Callable[[TaskProgress], None]]:
    """Gives the function that shows a new value. Any thread may call it, and `err` may be printed to meanwhile."""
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
    due, last = 0.0, ""
    steps: set[str] = set()

    def show(progress: TaskProgress) -> None:
        nonlocal due, last
        if progress.step.template not in steps or (time.monotonic() >= due and progress.text != last):
            steps.add(progress.step.template)
            due, last = time.monotonic() + LINE_SECONDS, progress.text
            err.print(printable(last))

    return show
