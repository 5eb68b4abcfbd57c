"""A video's sound and subtitle tracks, on the clock of its frames. Runs in the decoder process."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import av

from ..source import Track, Tracks
from . import video
from .timestamps import LONGEST_PAUSE

Disposition = av.stream.Disposition
TEXT_CODECS = ("mov_text", "subrip", "srt", "ass", "ssa", "webvtt", "text")
EXTRA_SOUND = Disposition.comment | Disposition.visual_impaired | Disposition.descriptions
EXTRA_TEXT = Disposition.comment | Disposition.forced
EXTRA_TITLE = re.compile(r"(?<!non.)(?<!not )\b(forced|commentary|^signs)\b", re.IGNORECASE)
INTERLEAVE = 2.0  # seconds by which a file may store sound before or after its frames
JITTER = 0.2  # seconds by which a stamp may fall back without the clock having restarted


def probe(path: Path) -> Tracks:
    """Reads only the header, so it takes a moment however large the file is."""
    with video.open_video(path) as (container, picture):
        sound = list(container.streams.audio)
        start = float((picture.start_time or 0) * picture.time_base)
        end = max((_end(container, one) - start for one in sound), default=0.0)
        texts = [one for one in container.streams.subtitles if _is_text(one)]
        return Tracks(
            _preferred(sound, container.streams.audio, EXTRA_SOUND),
            end,
            _preferred(texts, container.streams.subtitles, EXTRA_TEXT),
        )


def _end(container: Any, sound: Any) -> float:
    stated = sound.duration and float(((sound.start_time or 0) + sound.duration) * sound.time_base)
    return float(stated or (container.duration or 0) / av.time_base)


def _is_text(stream: Any) -> bool:
    return stream.codec_context is not None and stream.codec_context.name in TEXT_CODECS


def _preferred(streams: list[Any], of_their_kind: tuple[Any, ...], extra: Disposition) -> tuple[Track, ...]:
    """The default track comes first, and extras and those without a decoder last."""

    def is_extra(stream: Any) -> bool:
        title = stream.metadata.get("title") or stream.metadata.get("name", "")
        return bool(stream.disposition & extra or EXTRA_TITLE.search(title))

    def rank(stream: Any) -> tuple[bool, ...]:
        return stream.codec_context is None, is_extra(stream), not stream.disposition & Disposition.default

    return tuple(
        Track(of_their_kind.index(one), "" if one.language in (None, "und") else one.language, is_extra(one))
        for one in sorted(streams, key=rank)
    )


def timed_packets(path: Path, kind: str, number: int) -> Iterator[tuple[float, Any]]:
    """The packets of one of the `audio` or `subtitles` tracks, each with its time from the first frame.

    Where the file's clock breaks, the track breaks a little before or after the frames. Meanwhile it runs straight on.
    """
    origin = video.origin(path)
    with video.open_video(path) as (container, picture):
        [track] = container.streams.get({kind: number})
        clock = video.timestamp_repair(container, picture)
        offset = frames_offset = -origin  # from the file's clock to ours
        frames_time, expected = 0.0, None
        for packet in video.packets(container, picture, track):
            stamp = None if packet.pts is None else float(packet.pts * packet.time_base)
            if packet.stream.index == picture.index:
                if stamp is not None:
                    clock.restamp(packet)
                    frames_time = float(packet.pts * packet.time_base) - origin
                    frames_offset = frames_time - stamp
                continue
            stamp = (origin if expected is None else expected) if stamp is None else stamp
            if track.type != "audio" or abs(stamp + frames_offset - frames_time) < INTERLEAVE:
                offset = frames_offset
            elif expected is not None and (
                stamp < expected - JITTER or (clock.may_jump and stamp > expected + LONGEST_PAUSE)
            ):
                offset += expected - stamp
            expected = stamp + float((packet.duration or 0) * packet.time_base)
            yield stamp + offset, packet
