"""What a batch asks of each file, and whether the rows of an earlier run were asked the same."""

import hashlib
import json
import os
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from ...conversation import Attachment, Message, Request
from ...errors import UserError
from ...media.footage.sequence import arrange
from ...media.footage.time_range import TimeRange
from ...media.kinds import VIDEO_ENDINGS
from ...media.loader import MediaLoader
from ...notes import Note, Text
from ...selection import Selection
from ...settings import Settings, flag
from ..options import pop_form, pop_selection
from .item import Item

STILL = frozenset({".jpg", ".jpeg", ".png", ".bmp"})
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
    """The template's first message holds the prompt, and one attachment that has what is chosen of every file."""
    if item.error:
        raise UserError(item.error)
    first, values = template.messages[0], dict(item.options)
    if isinstance(schema := values.get("schema"), str) and item.folder:
        values["schema"] = Path(item.folder, schema)
    (own, times), form = pop_selection(values), pop_form(values)
    _check_applies(item, own, times)
    generation = template.generation.replace(**values) if values else template.generation
    messages = item.messages or (Message("user", (*item.files, item.prompt or first.text)),)
    is_across_files = bool(own.clock) or (bool(times) and (len(item.files) > 1 or not times.is_elapsed))
    chosen = _changed(own, Selection()) | ({} if is_across_files else _given(times.in_each_file()))
    for_all = _changed(first.attachments[0].selection, Selection())

    def selected(file: Attachment) -> list[Attachment]:
        return [file.select(**for_all | _changed(file.selection, Selection()) | chosen | {"clock": ""})]

    request = replace(
        template, messages=tuple(one.convert(selected) for one in messages), generation=generation, **form
    )
    if not is_across_files:
        return request
    last = next(iter(request.messages[-1].attachments), None)
    kept = Selection(pages=last.selection.pages, crop=last.selection.crop) if last else Selection()
    return arrange(loader, request, replace(kept, clock=own.clock), times).request


def _given(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _check_applies(item: Item, own: Selection, times: TimeRange) -> None:
    """A flag is for whichever files it suits. An item's own option was meant for its files."""
    endings = {"" if file.frames else file.path.suffix.lower() for file in item.files}
    if times and endings <= STILL | {".pdf"}:
        raise UserError("A time range needs a video, and there is none. For a document, choose pages.")
    if own.pages and endings <= STILL | VIDEO_ENDINGS:
        raise UserError("Pages were chosen, and there is no document.")
    if own.crop and not endings:
        raise UserError("A crop is for the files of this question, and it has none. Attach the file.")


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
