"""A conversation as OpenAI's messages. Media is read here, so it arrives upright, in its time range and small."""

import base64
import io
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from fractions import Fraction
from typing import Any

import av
from PIL import Image

from ..conversation import Attached, Message
from ..media.fit.fitter import Prompt
from ..media.selection import span_seconds
from ..media.source import Media, View
from ..settings import Generation
from ..utils.units import format_time
from .dialects import Dialect


def as_messages(
    prompt: Prompt, dialect: Dialect, parts_of: Callable[[View], Iterable[dict[str, Any]]]
) -> list[dict[str, Any]]:
    messages = prompt.messages if dialect.takes_reasoning else [replace(one, reasoning="") for one in prompt.messages]
    return _write(_out_of_results(messages), parts_of)


def with_whole_files(messages: list[Message[Media]], generation: Generation) -> list[dict[str, Any]]:
    """For another ShardChat, with the fields that docs/api.md describes."""

    def whole(media: Media) -> Iterator[dict[str, Any]]:
        file, kind = media.attachment, f"{media.source.kind}_url"
        part = _inline(kind, "application/octet-stream", file.path.read_bytes())
        if media.source.page_count:
            name = _text(file.name)["text"]
            part = {"type": "file", "file": {"filename": name, "file_data": part[kind]["url"]}}
        chosen = file.selection
        options: dict[str, Any] = {
            "max_pixels": generation.max_pixels,
            "pages": chosen.pages or None,
            "crop": chosen.crop,
        }
        if media.source.kind == "video":
            options |= {
                "start": chosen.start,
                "end": chosen.end,
                **generation.model_dump(include={"fps", "max_frames"}),
            }
        yield part | {name: value for name, value in options.items() if value is not None}

    return _write(messages, whole)


def _out_of_results(messages: list[Message[View]]) -> list[Message[View]]:
    """OpenAI's protocol has media only in a user's message, so one with the results' media follows them."""
    moved: list[Message[View]] = []
    for is_result, group in itertools.groupby(messages, lambda message: message.role == "tool"):
        run = list(group)
        if is_result and (views := [view for message in run for view in message.attachments]):
            run = [replace(message, parts=(message.text or "See below",)) for message in run]
            run.append(Message("user", ("From the tools:", *views)))
        moved += run
    return moved


def _write(
    messages: list[Message[Attached]], parts_of: Callable[[Attached], Iterable[dict[str, Any]]]
) -> list[dict[str, Any]]:
    result: list[dict[str, Any]] = []
    for message in messages:
        content: list[dict[str, Any]] = []
        for part in message.parts:
            if not isinstance(part, str):
                content += parts_of(part)
            elif part:
                content.append(_text(part))
        is_plain = all(part["type"] == "text" for part in content)
        said = "\n".join(part["text"] for part in content) if is_plain else content
        result.append({"role": message.role, "content": said})
        if message.reasoning:  # servers differ in which of the two names they read
            result[-1] |= dict.fromkeys(("reasoning_content", "reasoning"), _text(message.reasoning)["text"])
        if message.tool_calls:
            result[-1] |= {"content": said or None, "tool_calls": [call.to_json() for call in message.tool_calls]}
        elif message.role == "tool":
            result[-1]["tool_call_id"] = message.tool_call_id
    return result


def as_parts(view: View, frames: Iterator[Image.Image], as_video: bool) -> Iterator[dict[str, Any]]:
    times = view.timestamps
    if view.kind == "image":
        yield from map(_picture, frames)
    elif as_video and len(times) > 1 and not view.is_uneven:
        if times[0]:
            yield _text(f"This clip begins at {format_time(times[0])} of the video.")
        yield _video(frames, len(times) / span_seconds(view.media), (view.width, view.height))
    else:
        for time, frame in zip(times, frames, strict=True):
            yield from (_text(f"Frame at {time:.1f} s:"), _picture(frame))


def trial_clip() -> dict[str, Any]:
    return _video([Image.new("RGB", (112, 112), colour) for colour in ("red", "green", "blue", "white")], 2, (112, 112))


def _text(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text.encode(errors="replace").decode()}


def _inline(kind: str, mime: str, data: bytes) -> dict[str, Any]:
    return {"type": kind, kind: {"url": f"data:{mime};base64,{base64.b64encode(data).decode()}"}}


def _picture(picture: Image.Image) -> dict[str, Any]:
    picture.save(data := io.BytesIO(), "JPEG", quality=95, subsampling=0)
    return _inline("image_url", "image/jpeg", data.getvalue())


def _video(frames: Iterable[Image.Image], rate: float, size: tuple[int, int]) -> dict[str, Any]:
    """The sampled frames alone, at the rate that gives the clip its true length."""
    with av.open(data := io.BytesIO(), "w", format="mp4") as container:
        stream: Any = container.add_stream("libx264", Fraction(rate).limit_denominator(50_000), {"crf": "16"})
        stream.width, stream.height = size
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_image(frame)))
        container.mux(stream.encode())
    return _inline("video_url", "video/mp4", data.getvalue())
