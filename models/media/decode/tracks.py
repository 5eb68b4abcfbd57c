"""A video's sound and subtitle tracks, on the clock of its frames. Runs in the decoder process."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import av

from ..source import Tracks
from . import video
from .timestamps import LONGEST_PAUSE

Disposition = av.stream.Disposition
TEXT_CODECS = ("mov_text", "subrip", "srt", "ass", "ssa", "webvtt", "text")
INTERLEAVE = 2.0  # seconds by which a file may store sound before or after its frames
JITTER = 0.2  # seconds by which a stamp may fall back without the clock having restarted


def probe(path: Path) -> Tracks:
    """From the header, so it takes a moment however large the file is."""
    with video.open_video(path) as (container, picture):
        end = 0.0
        if (sound := sound_track(container)) is not None:
            start = float((picture.start_time or 0) * picture.time_base)
            stated = sound.duration and float(((sound.start_time or 0) + sound.duration) * sound.time_base)
            end = (stated or (container.duration or 0) / av.time_base) - start
        return Tracks(len(container.streams.audio), end, text_track(container) is not None)


def sound_track(container: Any) -> Any:
    return max(
        container.streams.audio,
        key=lambda track: (track.codec_context is not None, bool(track.disposition & Disposition.default)),
        default=None,
    )


def text_track(container: Any) -> Any:
    """A forced track comes last, since it has only the lines in a foreign language."""
    return max(
        (one for one in container.streams.subtitles if one.codec_context and one.codec_context.name in TEXT_CODECS),
        key=lambda track: (not track.disposition & Disposition.forced, bool(track.disposition & Disposition.default)),
        default=None,
    )


def timed_packets(path: Path, choose: Callable[[Any], Any], alive: Callable[[], None]) -> Iterator[tuple[float, Any]]:
    """The chosen track's packets, each with its time from the first frame.

    Where the file's clock breaks, the track breaks a little before or after the frames. Meanwhile it runs straight on.
    """
    origin = video.origin(path)
    with video.open_video(path) as (container, picture):
        track, clock = choose(container), video.clock_of(container, picture)
        offset = frames_offset = -origin  # from the file's clock to ours
        frames_time, expected = 0.0, None
        for packet in video.packets(container, picture, track):
            alive()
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
