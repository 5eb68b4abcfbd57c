"""Makes each item's request from the batch's template, which is the request for any file."""

from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from ...conversation import Attachment, Message, Request, question
from ...errors import UserError
from ...grounding.conventions import Convention
from ...media.footage.time_range import TimeRange
from ...media.loader import MediaLoader
from ...protocol.reader import at_rate
from ...selection import Selection
from ...serving.prepare import by_opening, prepare
from ..options import pop_form, pop_selection
from .boxes import with_boxes
from .item import Item

TRANSCRIBE = (
    "Transcribe this page as Markdown. Keep its wording and its reading order, write tables as Markdown tables, "
    "and add nothing of your own."
)
PAGE_TOKENS = 4096  # the longest answer, unless it is given. A dense page has more than the usual limit


def each_file(chosen: Selection, times: TimeRange) -> Attachment:
    """Makes the attachment that stands for the file in a template."""
    return Attachment(Path(), "", chosen).select(**times.in_each_file())


def for_pages(template: Request) -> Request:
    """A page is transcribed unless there is a prompt, and its answer may be long."""
    first = template.messages[0]
    generation = template.generation
    if not generation.is_given("max_new_tokens") and generation.thinking == "off":
        generation = generation.replace(max_new_tokens=PAGE_TOKENS)
    asked = question(first.text if first.text.strip() else TRANSCRIBE, first.attachments)
    return replace(template, messages=(asked,), generation=generation)


def request_for(item: Item, template: Request, loader: MediaLoader, convention: Convention | None) -> Request:
    """The template's first message holds the prompt, and one attachment that has what the flags choose of every file.

    A flag is for whichever files it suits. An item's own options are those of a question.
    """
    if item.error:
        raise UserError(item.error)
    values = dict(item.options)
    if isinstance(schema := values.get("schema"), str) and item.folder:
        values["schema"] = Path(item.folder, schema)
    selection, times = pop_selection(values)
    form = pop_form(values)
    generation = template.generation.replace(**values) if values else template.generation
    first = template.messages[0]
    by_flags = changed_fields(first.attachments[0].selection, Selection())
    frame_rate = generation.fps if "fps" in values else None  # an item's `fps` is also that of a list of frames
    if frame_rate and all(file.frames for file in item.files):
        generation = generation.replace(fps=template.generation.fps)

    def with_defaults(file: Attachment) -> list[Attachment]:
        if file.frames and frame_rate and not file.frame_rate:
            file = at_rate(file, frame_rate)
        return [file.select(**by_flags | changed_fields(file.selection, Selection()))]

    messages = item.messages or (Message("user", (*item.files, item.prompt or first.text)),)
    messages = tuple(message.convert(with_defaults) for message in messages)
    if item.boxes and item.boxes.asked:
        messages = with_boxes(messages, item.boxes.asked, convention, generation.max_pixels)
    request = replace(template, messages=messages, generation=generation, **form, **item.request_fields)
    if len(item.files) == 1 and times and times.is_elapsed:  # an end that the item leaves open stays as it was
        own = request.attachments[0].selection
        times = TimeRange(
            own.start if times.start is None else times.start, own.end if times.end is None else times.end
        )
    return prepare(request, by_opening(loader), selection, times).request


def changed_fields(value: Any, plain: Any) -> dict[str, Any]:
    return {f.name: getattr(value, f.name) for f in fields(value) if getattr(value, f.name) != getattr(plain, f.name)}
