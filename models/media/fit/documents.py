"""Fits a document to its share of a context: fewer pages, rather than pages too small to read."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from ...notes import Level, Note
from ...utils.pages import chosen_pages, format_pages
from ..source import Media, View
from .budget import Bounds

READABLE_PIXELS = 1024 * 1024  # about 105 dots an inch on A4 or Letter
NEARLY = 0.6  # of those, as a model's own grid or tiles may round them down
LONGEST_NAME = 100


@dataclass(frozen=True)
class PageFitter:
    fit_picture: Callable[[Media, Bounds], tuple[View, int]]  # the best view within the bounds, and its cost
    count_tokens: Callable[[str], int]
    most: int | None  # pages

    def fit(self, document: Media, bounds: Bounds) -> tuple[View, int]:
        """The first or the best pages that fit at a readable size, and at least one. They share the room left."""
        pages = document.page_by_page()[: self.most]
        caption = self.count_tokens(_caption(max(pages, key=lambda page: page.source.pages[0].number))) + 1
        by_size: dict[tuple[int, int, Bounds], tuple[View, int]] = {}

        def fit_page(page: Media, within: Bounds) -> tuple[View, int]:
            if (key := (page.source.width, page.source.height, within)) not in by_size:
                by_size[key] = self.fit_picture(page, within)
            return replace(by_size[key][0], media=page), by_size[key][1]

        pixels = min(bounds.pixels or READABLE_PIXELS, READABLE_PIXELS)
        readable, spare = replace(bounds, tokens=max(1, bounds.tokens - caption), pixels=pixels), bounds.tokens
        least: list[tuple[View, int]] = []
        for page in pages:
            view, cost = fit_page(page, readable)
            if least and cost + caption > spare:
                break
            least.append((view, cost))
            spare -= cost + caption
        more = max(0, spare) // len(least)
        larger = [fit_page(view.media, replace(bounds, tokens=cost + more)) for view, cost in least]
        chosen = [max(pair, key=lambda one: one[0].width * one[0].height) for pair in zip(least, larger, strict=True)]
        views = tuple(sorted((view for view, _ in chosen), key=lambda view: view.media.source.pages[0].number))
        whole = replace(views[0], media=document, tokens=sum(view.tokens for view in views), pages=views)
        return whole, sum(cost + caption for _, cost in chosen)


def as_parts(view: View, as_plain_text: Callable[[str], str] | None) -> list[str | View]:
    """What stands in a message for a view. A model that takes text between pictures is told each page's number."""
    if not view.pages or as_plain_text is None:
        return list(view.pages or [view])
    parts: list[str | View] = []
    for page in view.pages:
        parts += [as_plain_text(_caption(page.media)), page]
    return parts


def _caption(page: Media) -> str:
    name = " ".join(page.attachment.name.split())[:LONGEST_NAME]
    return f"\nPage {page.source.pages[0].number} of {page.source.page_count} ({name}):"


def is_partial(view: View) -> bool:
    return 0 < len(view.pages) < view.media.source.page_count


def lacks_pages(view: View) -> bool:
    """Whether a view lacks some of the pages that were asked for."""
    media = view.media
    return 0 < len(view.pages) < sum(map(len, chosen_pages(media.attachment.selection.pages, media.source.page_count)))


def describe(view: View) -> list[Note]:
    source, name = view.media.source, view.media.attachment.name
    numbers = format_pages(page.media.source.pages[0].number for page in view.pages)
    values = {"pages": numbers, "count": source.page_count, "name": name}
    level: Level = "missed" if lacks_pages(view) else "routine"
    notes: list[Note] = [
        Note("The model was shown pages {pages} of {count} of '{name}'.", "pages_shown", level, **values)
        if len(view.pages) > 1
        else Note("The model was shown page {pages} of {count} of '{name}'.", "pages_shown", level, **values)
    ]
    if lacks_pages(view):
        scores = view.media.attachment.scores
        notes.append(
            Note(
                "No more fit at a readable size, so those were chosen by the question.[ Choose others with {@pages}.]",
                "pages_left_out",
                "missed",
            )
            if scores and scores.pages
            else Note("No more fit at a readable size.[ Choose other pages with {@pages}.]", "pages_left_out", "missed")
        )
    if small := next(filter(_is_small, view.pages), None):
        notes.append(
            Note(
                "At {width}x{height}, small print in '{name}' may be unreadable. A larger [{@context} or "
                "]{@max_pixels} gives a page more room.",
                "small_print",
                width=small.width,
                height=small.height,
                name=name,
            )
        )
    if source.embedded_files:
        notes.append(
            Note(
                "'{name}' has files embedded in it, which the model was not shown.",
                "embedded_files",
                "missed",
                name=name,
            )
        )
    return notes


def _is_small(page: View) -> bool:
    source = page.media.source
    return page.width * page.height < NEARLY * min(READABLE_PIXELS, source.width * source.height)
