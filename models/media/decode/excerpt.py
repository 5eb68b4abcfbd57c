"""A time range of a video, as an MP4 that plays anywhere. Runs in the decoder process.

It is encoded anew, since a copy could begin only at a keyframe, and would keep a codec or a rotation that players lack.
"""

import bisect
import contextlib
import itertools
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np
from PIL import Image

from ...process import heartbeat
from ..selection import ROUNDING, frame_at
from ..source import CLIP_MARK, Excerpt, Track, UnreadableError, shrink
from . import sound, tracks

RATE, CHANNELS = 48_000, 2
LOUDEST = 32_767
TICK = Fraction(1, 90_000)
BT709, LIMITED_RANGE = 1, 1  # as FFmpeg numbers them
LONGEST_EDGE = 4096


def frames(piece: Excerpt) -> list[int]:
    """Gives the frames that are on the screen at some time in the range."""
    first = frame_at(piece.source, piece.start)
    return list(range(first, max(first + 1, bisect.bisect_left(piece.source.times, piece.end - ROUNDING))))


def size(piece: Excerpt) -> tuple[int, int]:
    width, height = shrink(piece.source.width, piece.source.height, piece.pixels, LONGEST_EDGE)
    return max(2, width - width % 2), max(2, height - height % 2)  # H.264 needs even sizes


def read_sound(pieces: list[Excerpt]) -> np.ndarray | None:
    """Returns [1, samples of both channels in turn], or None if all the pieces are silent."""
    held: list[sound.Block] = []
    written = 0
    for piece in pieces:
        first, last = round(piece.start * RATE), round(piece.end * RATE)
        held.append((written, np.frombuffer(_samples(piece, first, last), np.int16)))
        written += CHANNELS * (last - first)
    samples = any(len(one) for _, one in held) and sound.assemble(held, 0, written)
    return np.frombuffer(samples, np.int16)[None] if samples else None


def _samples(piece: Excerpt, first: int, last: int) -> bytes:
    """A clip has one track, so those that belong together are mixed."""
    heard: list[Track] = []
    mix = np.zeros(CHANNELS * (last - first), np.int32)
    for track in () if piece.source.reader == "pillow" else tracks.probe(piece.path).sound:
        if heard and not track.goes_with(heard[0]):
            continue
        try:
            samples = _track_samples(piece, track, first, last)
        except UnreadableError:
            if not heard:
                raise
            continue
        if samples:
            heard.append(track)
            mix += np.frombuffer(samples, np.int16)
    peak = np.abs(mix).max(initial=0)
    return (mix * (LOUDEST / max(LOUDEST, peak))).astype(np.int16).tobytes() if heard else b""


def _track_samples(piece: Excerpt, track: Track, first: int, last: int) -> bytes:
    lead_in = piece.start - sound.LEAD_IN
    blocks = sound.read_blocks(piece.path, track.number, lambda time: time > lead_in, RATE, "stereo")
    with contextlib.closing(blocks):
        held = [(CHANNELS * at, samples) for at, samples in itertools.takewhile(lambda block: block[0] < last, blocks)]
    return sound.assemble(held, CHANNELS * first, CHANNELS * last)


def write(target: Path, pictures: Iterator[Image.Image], times: list[float], samples: np.ndarray | None) -> None:
    """Writes the MP4. `times` has each picture's time, and then that of the end."""
    stamps = list(itertools.accumulate([0, *(round(time / TICK) for time in times[1:])], lambda a, b: max(a + 1, b)))
    durations = {stamp: following - stamp for stamp, following in itertools.pairwise(stamps)}
    first = next(pictures)
    with av.open(str(target), "w", format="mp4", options={"movflags": "+faststart"}) as container:
        container.metadata["comment"] = CLIP_MARK
        video = _video_stream(container, first.size, max(1, round(len(durations) / float(stamps[-1] * TICK))))
        audio: Any = None if samples is None else container.add_stream("aac", RATE, layout="stereo")

        def encode(frame: Any) -> None:
            for packet in video.encode(frame):
                packet.duration = durations[packet.pts]
                container.mux(packet)

        written = 0
        for stamp, picture in zip(durations, itertools.chain([first], pictures), strict=True):
            heartbeat()
            frame = av.VideoFrame.from_image(picture).reformat(
                format="yuv420p", dst_colorspace="ITU709", dst_color_range="MPEG"
            )
            frame.pts, frame.time_base = stamp, TICK
            encode(frame)
            reached = round((stamp + durations[stamp]) * TICK * RATE)
            if samples is not None and (piece := samples[:, CHANNELS * written : CHANNELS * reached]).size:
                block = av.AudioFrame.from_ndarray(piece.copy(), "s16", "stereo")
                block.sample_rate, block.pts, written = RATE, written, reached
                container.mux(audio.encode(block))
        encode(None)
        if audio:
            container.mux(audio.encode())


def _video_stream(container: Any, size: tuple[int, int], rate: int) -> Any:
    stream = container.add_stream("libx264", min(rate, 120), {"preset": "veryfast", "crf": "18", "bf": "0"})
    codec, (stream.width, stream.height) = stream.codec_context, size
    stream.time_base = codec.time_base = TICK
    codec.colorspace = codec.color_primaries = codec.color_trc = BT709
    codec.color_range = LIMITED_RANGE
    return stream
