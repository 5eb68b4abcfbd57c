"""Messages in OpenAI's form, as a batch's list or a program gives them, and as a program gets them back."""

import base64
import json
import mimetypes
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..conversation import Attachment, Message, Role, Sampling, ToolCall
from ..errors import UserError
from ..selection import Crop, Selection
from ..serving.unread import unread_fields
from ..utils.pages import parse_pages
from ..utils.units import MIB, parse_time

Attach = Callable[[object], Attachment]
ROLES: dict[str, Role] = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("tool", "observation", "tool_response"), "tool"),
}
MEDIA_KEYS = ("image_url", "video_url", "image", "video", "file", "file_data", "url", "path")
SAMPLING = {"fps": float, "max_frames": int, "min_frames": int, "max_pixels": int, "min_pixels": int}
SOURCE_KEYS = ("file_data", "url", "bytes", "path")
PART_KEYS = {"type", "filename", "file_id", "start", "end", "video_start", "video_end", "pages", "crop", "detail"}
PART_KEYS |= {"num_frames", "nframes", *SAMPLING}
KEYS_BY_ROLE = {"assistant": ("tool_calls", "reasoning_content", "reasoning"), "tool": ("tool_call_id", "name")}
LOW_DETAIL = 512 * 512
LARGEST_INLINE = 64 * MIB


def read_messages(turns: object, attach: Attach) -> list[Message[Attachment]]:
    """ShareGPT's `from` and `value` serve for `role` and `content`. A part with no source becomes its placeholder."""
    if not isinstance(turns, list | tuple) or not all(isinstance(turn, Mapping) for turn in turns):
        raise UserError("The messages must be a list of objects, each with a role and a content.")
    try:
        return [_message(turn, attach) for turn in turns]
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise UserError("A message cannot be read ({cause}).", cause=str(error)[:200]) from None


def _message(turn: Mapping[str, Any], attach: Attach) -> Message[Attachment]:
    named = str(turn.get("role") or turn.get("from") or "")
    if not (role := ROLES.get(named.lower())):
        raise UserError("A message has the role '{role}'. Give system, user, assistant or tool.", role=named[:40])
    content_key = "value" if turn.get("content") is None else "content"
    content = turn.get(content_key)
    if isinstance(content, Mapping) and "type" in content and role != "tool":
        content = [content]
    listed = content if isinstance(content, list | tuple) else ["" if content is None else str(content)]
    calls = tuple(map(_call, turn.get("tool_calls") or ()))
    used = ("role", "from", content_key, *KEYS_BY_ROLE.get(role, ()))
    unread = unread_fields(turn, used, "message", needs_all=content is None and not calls)
    parts = tuple(part if isinstance(part, str) else _part(part, attach, unread) for part in listed)
    return Message(
        role,
        parts,
        calls,
        str(turn.get("tool_call_id") or "call") if role == "tool" else "",
        str(turn.get("reasoning_content") or turn.get("reasoning") or ""),
        tuple(unread),
    )


def _call(given: Mapping[str, Any]) -> ToolCall:
    name, arguments = given["function"]["name"], given["function"]["arguments"]
    written = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return ToolCall(given.get("id") or "call", name, written)


def _part(given: Mapping[str, Any], attach: Attach, unread: list[str]) -> str | Attachment:
    """The names of the part's unused fields are added to `unread`."""
    part = {name: value for name, value in given.items() if value is not None}
    kind = str(part.get("type", "text")).removeprefix("input_").removeprefix("output_").removesuffix("_url")
    if kind == "text":
        unread += unread_fields(part, ("type", "text"), kind, needs_all="text" not in part)
        return str(part["text"])
    if kind not in ("image", "video", "file"):
        raise UserError("A message has a part of the type '{kind}', which the model cannot take.", kind=kind[:40])
    source = next((part.pop(key) for key in MEDIA_KEYS if key in part), None)
    if isinstance(source, Mapping):
        part |= {name: value for name, value in source.items() if name not in SOURCE_KEYS}
        source = next((source[key] for key in SOURCE_KEYS if source.get(key)), None)
    if part.get("file_id") and source is None:
        raise UserError("A file_id names a file on OpenAI's servers. Give the file's path, or its data.")
    unread += unread_fields(part, PART_KEYS, kind, needs_all=source is None or bool(part.get("text")))
    if source is None:
        return f"<{kind}>"
    file = attach(source)
    return replace(
        file, name=str(part.get("filename") or file.name), selection=_selection(part), sampling=_sampling(part)
    )


def _selection(part: Mapping[str, Any]) -> Selection:
    times = (part.get(name, part.get(f"video_{name}")) for name in ("start", "end"))
    start, end = (None if time is None else parse_time(str(time)) for time in times)
    pages = parse_pages(str(part["pages"])) if part.get("pages") else ""
    return Selection(start, end, pages=pages, crop=Crop.parse(part["crop"]) if part.get("crop") else None)


def _sampling(part: Mapping[str, Any]) -> Sampling:
    values: dict[str, Any] = {"max_pixels": LOW_DETAIL} if part.get("detail") == "low" else {}
    if count := part.get("num_frames") or part.get("nframes"):
        values |= {"min_frames": int(count), "max_frames": int(count), "is_even": True}
    values |= {name: kind(part[name]) for name, kind in SAMPLING.items() if name in part}
    if any(value <= 0 for value in values.values()):
        raise ValueError("frames and pixels are counted from 1")
    return Sampling(**values)


def write_messages(
    messages: Sequence[Message[Attachment]], kind_of: Callable[[Attachment], str]
) -> list[dict[str, Any]]:
    """`kind_of` tells "image", "video" or "file"."""
    written = []
    for message in messages:
        kept = [part for part in message.parts if isinstance(part, str) or not part.selection.omitted]
        parts = [_text(part) if isinstance(part, str) else _written(part, kind_of(part)) for part in kept]
        turn: dict[str, Any] = {"role": message.role, "content": parts if message.attachments else message.text}
        turn |= {"tool_calls": [call.to_json() for call in message.tool_calls]} if message.tool_calls else {}
        written.append(turn | ({"tool_call_id": message.tool_call_id} if message.tool_call_id else {}))
    return written


def _text(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}


def _written(file: Attachment, kind: str) -> dict[str, Any]:
    chosen, asked = file.selection, file.sampling
    options = {"start": chosen.start, "end": chosen.end, "pages": chosen.pages, "crop": chosen.crop and [*chosen.crop]}
    options |= {name: getattr(asked, name) for name in SAMPLING}
    part: dict[str, Any]
    if file.frames:
        part = {"type": "video", "video": [_url(Attachment(frame.path, "")) for frame in file.frames]}
    elif kind == "file":
        part = {"type": "file", "file": {"filename": file.name, "file_data": _url(file)}}
    else:
        part = {"type": f"{kind}_url", f"{kind}_url": {"url": _url(file)}}
    return part | {name: value for name, value in options.items() if value}


def _url(file: Attachment) -> str:
    if file.path.stat().st_size > LARGEST_INLINE:
        return file.path.as_uri()
    mime = mimetypes.guess_type(file.path)[0] or "application/octet-stream"
    return f"data:{mime};base64,{base64.b64encode(file.path.read_bytes()).decode()}"
