"""What a batch asks of each file, and whether the rows of an earlier run were asked the same."""

import hashlib
import json
import os
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from ...conversation import Attachment, Request
from ...errors import UserError
from ...media.footage.time_range import TimeRange
from ...selection import Selection
from ...settings import Settings, flag
from ...utils.i18n import Text
from .inputs import Item, encodable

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


def request_for(item: Item, template: Request) -> Request:
    """The template's first message holds one attachment, whose path and name are filled in, and the prompt."""
    first, path = template.messages[0], Path(item.file)
    file = replace(first.attachments[0], path=path, name=encodable(path.name))
    return replace(template, messages=(replace(first, parts=(file, item.prompt or first.text)), *template.messages[1:]))


def describe(template: Request, settings: Settings, model: str) -> dict[str, Any]:
    """All that the answers depend on, by the flags' names. Defaults are left out, and so is a model not yet known."""
    first = template.messages[0]
    model = settings.model or model
    asked = {
        "prompt": first.text,
        "model": os.path.realpath(model) if os.path.isdir(model) and not settings.is_remote else model,
        "revision": settings.revision,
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
                "The answers in '{name}' were made with another {flag} ({before}). "
                "Give another --output, or start again with --overwrite.",
                name=output,
                flag=flag(FLAGS.get(name, name)),
                before=repr(before[name])[:200] if name in before else Text("none"),
            )
    flags = ", ".join(map(flag, changed))
    return [Text("Rows that were there already were made with another {flag}.", flag=flags)] if changed else []
