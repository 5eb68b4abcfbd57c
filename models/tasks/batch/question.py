"""What a batch asks of each file, and whether the rows of an earlier run were asked the same."""

import hashlib
import json
import os
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from ...conversation import Attachment, Message, Request
from ...errors import UserError
from ...media.footage.time_range import TimeRange
from ...media.loader import MediaLoader
from ...notes import Note, Text
from ...protocol.reader import at_rate
from ...selection import Selection
from ...serving.prepare import by_opening, prepare
from ...settings import Settings, flag
from ..options import pop_form, pop_selection
from .item import Item

FLAGS = {"start": "from", "end": "to"}
# These may change between runs, with a note: that is how a user gets failed rows to succeed.
ADJUSTABLE = frozenset(
    [
        *("temperature", "top_p", "top_k", "repetition_penalty", "seed", "thinking"),
        *("presence_penalty", "frequency_penalty"),
        *("max_new_tokens", "max_frames", "fps", "max_pixels", "sampling", "speech"),
    ]
)


class OtherQuestionError(UserError):
    pass


def each_file(chosen: Selection, times: TimeRange) -> Attachment:
    """Stands for the file in a batch's template."""
    return Attachment(Path(), "", chosen).select(**times.in_each_file())


def request_for(item: Item, template: Request, loader: MediaLoader) -> Request:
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
    by_flags = _changed(first.attachments[0].selection, Selection())
    frame_rate = generation.fps if "fps" in values else None  # an item's `fps` is also that of a list of frames
    if frame_rate and all(file.frames for file in item.files):
        generation = generation.replace(fps=template.generation.fps)

    def with_defaults(file: Attachment) -> list[Attachment]:
        if file.frames and frame_rate and not file.frame_rate:
            file = at_rate(file, frame_rate)
        return [file.select(**by_flags | _changed(file.selection, Selection()))]

    messages = item.messages or (Message("user", (*item.files, item.prompt or first.text)),)
    messages = tuple(message.convert(with_defaults) for message in messages)
    request = replace(template, messages=messages, generation=generation, **form)
    if len(item.files) == 1 and times and times.is_elapsed:  # an end that the item leaves open stays as it was
        own = request.attachments[0].selection
        times = TimeRange(
            own.start if times.start is None else times.start, own.end if times.end is None else times.end
        )
    return prepare(request, by_opening(loader), selection, times).request


def describe(template: Request, settings: Settings, model: str, each_page: bool) -> dict[str, Any]:
    """All that the answers depend on, by the flags' names. Defaults are left out, and so is a model not yet known."""
    first = template.messages[0]
    model = settings.model or model
    asked = {
        "prompt": first.text,
        "model": os.path.realpath(model) if os.path.isdir(model) and not settings.is_remote else model,
        "revision": settings.revision,
        "each_page": each_page or None,
        **template.generation.model_dump(exclude_defaults=True),
        **_changed(template, Request(template.messages, template.generation)),
        **_changed(first.attachments[0].selection, Selection()),
    }
    return dict(json.loads(json.dumps({name: v for name, v in asked.items() if v not in (None, "")}, default=repr)))


def fingerprint(asked: dict[str, Any]) -> str:
    """Of the question, without the model and the settings that may change."""
    fixed = {name: value for name, value in asked.items() if name not in {*ADJUSTABLE, "model", "revision"}}
    return hashlib.sha256(json.dumps(fixed, sort_keys=True).encode()).hexdigest()[:16]


def _changed(value: Any, plain: Any) -> dict[str, Any]:
    return {f.name: getattr(value, f.name) for f in fields(value) if getattr(value, f.name) != getattr(plain, f.name)}


def compare(before: dict[str, Any], now: dict[str, Any], output: str) -> list[str]:
    """Refuses to mix the answers to different questions in one output. Returns notes on lesser differences."""
    passed_over = {"quantize", "dtype"} | ({"model"} - set(now))  # the model's fingerprint tells about these
    changed = [
        name for name in before | now if before and before.get(name) != now.get(name) and name not in passed_over
    ]
    for name in changed:
        if name not in ADJUSTABLE:
            raise OtherQuestionError(
                "The answers in '{name}' were made with another {flag} ({before}). Give another {@output}, or start "
                "again with {@overwrite}.",
                name=output,
                flag=flag(FLAGS.get(name, name)),
                before=repr(before[name])[:200] if name in before else Text("none"),
            )
    flags = ", ".join(map(flag, changed))
    return (
        [Note("Rows that were there already were made with another {flag}.", "other_options", flag=flags)]
        if changed
        else []
    )
