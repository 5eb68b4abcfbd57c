"""Writes OpenAI's messages and tools, such that the reader gets the same back."""

import base64
import itertools
import mimetypes
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, Literal

from ..conversation import Attached, Attachment, Message, Request
from ..structured.schema import ANY_OBJECT
from ..utils.units import MIB
from .reader import FOR_VIDEOS, default_name

Json = dict[str, Any]
PartKind = Literal["image", "video", "file"]
LARGEST_INLINE = 64 * MIB


def write_messages(messages: Sequence[Message[Attached]], parts_of: Callable[[Attached], Iterable[Json]]) -> list[Json]:
    return [_message(message, parts_of) for message in messages]


def _message(message: Message[Attached], parts_of: Callable[[Attached], Iterable[Json]]) -> Json:
    parts: list[Json] = []
    for part in message.parts:
        if not isinstance(part, str):
            parts += parts_of(part)
        elif part:
            parts.append(text_part(part))
    written: Json = {"role": message.role, "content": parts}
    if not parts:
        written["content"] = None if message.tool_calls else ""
    elif len(parts) == 1 and parts[0]["type"] == "text":
        written["content"] = parts[0]["text"]
    if message.reasoning:  # servers differ in which of the two names they read
        written["reasoning_content"] = written["reasoning"] = _encodable(message.reasoning)
    if message.tool_calls:
        written["tool_calls"] = [call.to_json() for call in message.tool_calls]
    if message.role == "tool":
        written["tool_call_id"] = message.tool_call_id
    return written


def write_history(messages: Sequence[Message[Attachment]], kind_of: Callable[[Attachment], PartKind]) -> list[Json]:
    """Writes a conversation for a program to keep. A large file becomes a `file:` URL."""
    numbers = itertools.count(1)

    def url_of(path: Path) -> str:
        return path.as_uri() if path.stat().st_size > LARGEST_INLINE else file_as_data_url(path)

    def parts_of(file: Attachment) -> list[Json]:
        if file.selection.omitted:
            return []
        kind = kind_of(file)
        # A video's name is told to the model. A picture's is not, and OpenAI has no field for it.
        is_named = file.name != default_name(next(numbers)) and kind == "video"
        return [file_part(file, kind, url_of, is_named)]

    return write_messages(messages, parts_of)


def file_part(file: Attachment, kind: PartKind, url_of: Callable[[Path], str], is_named: bool) -> Json:
    """Writes a whole file, with all the options that a part can have."""
    name = _encodable(file.name)
    part: Json
    if file.frames:
        part = {"type": "video", "video": [url_of(frame.path) for frame in file.frames]}
    elif kind == "file":
        part = {"type": "file", "file": {"filename": name, "file_data": url_of(file.path)}}
    else:
        part = url_part(kind, url_of(file.path))
    if is_named and kind != "file":
        part["filename"] = name
    for option, value in _options(file).items():
        if value is not None and (kind == "video" or option not in FOR_VIDEOS):
            part[option] = value
    return part


def _options(file: Attachment) -> Json:
    selection = file.selection
    sampling = file.sampling
    options: Json = {
        "start": selection.start,
        "end": selection.end,
        "pages": selection.pages or None,
        "crop": selection.crop and list(selection.crop),
        "fps": file.frame_rate if file.frames else sampling.fps,
        "min_pixels": sampling.min_pixels,
        "max_pixels": sampling.max_pixels,
        "total_pixels": sampling.total_pixels,
    }
    if sampling.is_even:
        options["num_frames"] = sampling.max_frames
    else:
        options |= {"min_frames": sampling.min_frames, "max_frames": sampling.max_frames}
    if sampling.size:
        options["resized_width"], options["resized_height"] = sampling.size
    return options


def text_part(text: str) -> Json:
    return {"type": "text", "text": _encodable(text)}


def url_part(kind: PartKind, url: str) -> Json:
    return {"type": f"{kind}_url", f"{kind}_url": {"url": url}}


def data_url(mime: str, data: bytes) -> str:
    return f"data:{mime};base64,{base64.b64encode(data).decode()}"


def file_as_data_url(path: Path) -> str:
    return data_url(mimetypes.guess_type(path)[0] or "application/octet-stream", path.read_bytes())


def _encodable(text: str) -> str:
    return text.encode(errors="replace").decode()


def write_answer_form(request: Request, names_a_tool: bool) -> Json:
    """Writes a request's schema and tools. A server that takes no named `tool_choice` is offered that tool alone."""
    fields: Json = {}
    if request.schema == ANY_OBJECT:
        fields["response_format"] = {"type": "json_object"}
    elif request.schema is not None:
        fields["response_format"] = {"type": "json_schema", "json_schema": {"name": "answer", "schema": request.schema}}
    tools = [tool for tool in request.tools if names_a_tool or request.required_tool in ("", tool.name)]
    if not tools:
        return fields
    fields["tools"] = [tool.to_json() for tool in tools]
    for tool, written in zip(tools, fields["tools"], strict=True):
        if tool.strict:
            written["function"]["strict"] = True
    fields["tool_choice"] = request.tool_choice
    if names_a_tool and request.required_tool:
        fields["tool_choice"] = {"type": "function", "function": {"name": request.required_tool}}
    if not request.parallel_tool_calls:
        fields["parallel_tool_calls"] = False
    return fields
