"""--each-page: one item for each page of a document."""

import contextlib
import itertools
import threading
from collections.abc import Iterable, Iterator
from dataclasses import replace

from ...errors import UserError
from ...media.loader import MediaLoader
from ...notes import Text
from ...settings import Settings
from ...utils.pages import chosen_pages
from ..options import pop_selection
from .item import Item, digest

TRANSCRIBE = (
    "Transcribe this page as Markdown. Keep its wording and its reading order, write tables as Markdown tables, "
    "and add nothing of your own."
)
PAGE_TOKENS = 4096  # the longest answer, unless it is given. A dense page has more than the usual limit


def each_page(items: Iterable[Item], pages: str, settings: Settings) -> Iterator[Item]:
    """An item that is no document stays as it is. So does one that cannot be read, whose request then says why."""
    with contextlib.closing(MediaLoader(settings)) as loader:
        for item in items:
            if len(item.files) > 1:
                yield replace(item, error=Text("{@each_page} takes one file for each item."))
            else:
                yield from (_pages_of(item, pages, loader) if item.files and not item.error else None) or [item]


def _pages_of(item: Item, pages: str, loader: MediaLoader) -> Iterator[Item] | None:
    try:
        own = pop_selection(dict(item.options))[0].pages or item.files[0].selection.pages
        count = loader.read("page_count", item.files[0], threading.Event())
    except UserError:
        return None
    if not (chosen := chosen_pages(own or pages, count)):
        return None
    return (
        replace(
            item, options=item.options | {"pages": n}, labels=item.labels | {"page": n}, content=digest(item.key, n)
        )
        for n in itertools.chain.from_iterable(chosen)
    )
