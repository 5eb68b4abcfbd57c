"""Fitted media as parts for another server. It is read here, so it arrives upright, in its time range and small."""

import io
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from fractions import Fraction
from typing import Any

import av
from PIL import Image

from ..conversation import Message
from ..media.selection import span_seconds
from ..media.source import View
from ..protocol.writer import Json, data_url, text_part, url_part
from ..utils.units import format_time


def as_any_server_takes(messages: list[Message[View]], takes_reasoning: bool) -> list[Message[View]]:
    """Some servers take a message without media only as one text."""
    plain = []
    for message in _out_of_results(messages):
        parts = message.parts if message.attachments else ("\n".join(str(text) for text in message.parts if text),)
        plain.append(replace(message, parts=parts, reasoning=message.reasoning if takes_reasoning else ""))
    return plain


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


def as_parts(view: View, frames: Iterator[Image.Image], as_video: bool) -> Iterator[Json]:
    times = view.timestamps
    if view.kind == "image":
        yield from map(_picture, frames)
    elif as_video and len(times) > 1 and not view.is_uneven:
        if times[0]:
            yield text_part(f"This clip begins at {format_time(times[0])} of the video.")
        yield _video(frames, len(times) / span_seconds(view.media), (view.width, view.height))
    else:
        for time, frame in zip(times, frames, strict=True):
            yield from (text_part(f"Frame at {time:.1f} s:"), _picture(frame))


def trial_clip() -> Json:
    return _video([Image.new("RGB", (112, 112), colour) for colour in ("red", "green", "blue", "white")], 2, (112, 112))


def _picture(picture: Image.Image) -> Json:
    picture.save(data := io.BytesIO(), "JPEG", quality=95, subsampling=0)
    return url_part("image", data_url("image/jpeg", data.getvalue()))


def _video(frames: Iterable[Image.Image], rate: float, size: tuple[int, int]) -> Json:
    """Encodes the sampled frames alone, at the rate that gives the clip its true length."""
    with av.open(data := io.BytesIO(), "w", format="mp4") as container:
        stream: Any = container.add_stream("libx264", Fraction(rate).limit_denominator(50_000), {"crf": "16"})
        stream.width, stream.height = size
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_image(frame)))
        container.mux(stream.encode())
    return url_part("video", data_url("video/mp4", data.getvalue()))
