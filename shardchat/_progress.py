"""Progress in a terminal or a notebook, and nothing in a log file."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator

from .models.conversation import Event, Progress
from .models.errors import printable
from .models.tasks.pace import StagePaces


@contextlib.contextmanager
def status_line() -> Iterator[Callable[[str], None]]:
    from tqdm import tqdm

    hidden = False if "ipykernel" in sys.modules else None  # None leaves it to whether standard error is a terminal
    with tqdm(bar_format="{desc}", leave=False, disable=hidden) as line:
        shown = ""

        def show(text: str) -> None:
            nonlocal shown
            if text != shown:
                line.set_description_str(printable(shown := text))

        yield show


def showing_the_wait(answer: Iterable[Event]) -> Iterator[Event]:
    """Shows an answer's progress until its first word, and passes on the events from there."""
    events, paces = iter(answer), StagePaces()
    with status_line() as show:
        while isinstance(event := next(events), Progress):
            show(paces.at(event).text)
    yield event
    yield from events
