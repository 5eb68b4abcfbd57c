"""Progress in a terminal or a notebook, and nothing in a log file."""

import contextlib
import sys
from collections.abc import Callable, Iterator

from .models.errors import printable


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
