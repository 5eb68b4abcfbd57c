"""A video's sound, as 16-bit mono samples. Runs in the decoder process."""

import contextlib
from collections import deque
from collections.abc import Callable, Generator, Iterator
from pathlib import Path

import av
import numpy as np

from ..source import SAMPLE_RATE, UnreadableError
from . import tracks, video

SILENCE = 16  # of 32,768. A muted track is not always all zeros: A-law has no zero, and some encoders dither
LEAD_IN = 1.0  # seconds that are decoded before the first that is wanted, for the codec to settle
DRIFT = 0.05  # samples follow on from each other until their stamps differ from that by so many seconds
FIRST_PACKETS = 8  # so many may give no samples, in a track that is whole
FADE, INVERTED = 0.95, 3  # the difference is heard while it has so many times the power of the sum
Block = tuple[int, np.ndarray]  # the number of its first sample, and the samples


def is_audible(path: Path, track: int, start: float, end: float) -> bool:
    """Whether a range has any sound. Reading stops at the first."""
    with contextlib.closing(read_blocks(path, track, lambda time: time > start - LEAD_IN)) as blocks:
        for position, samples in blocks:
            if position >= end * SAMPLE_RATE:
                break
            if position >= start * SAMPLE_RATE and not _is_silent(samples):
                return True
    return False


def read(path: Path, track: int, spans: list[tuple[float, float]]) -> Iterator[bytes]:
    """The samples of each span, or none if it is silent. The spans are in order, and may overlap."""
    waiting = deque((round(start * SAMPLE_RATE), round(end * SAMPLE_RATE)) for start, end in spans)
    held: list[Block] = []
    with contextlib.closing(
        read_blocks(path, track, lambda time: time > waiting[0][0] / SAMPLE_RATE - LEAD_IN)
    ) as blocks:
        for position, samples in blocks:
            while position >= waiting[0][1]:
                yield assemble(held, *waiting.popleft())
                if not waiting:
                    return
                held = [block for block in held if block[0] + len(block[1]) > waiting[0][0]]
            held.append((position, samples))
    for span in waiting:
        yield assemble(held, *span)


def assemble(blocks: list[Block], start: int, end: int) -> bytes:
    """Joins the samples, with silence where nothing was recorded."""
    whole = np.zeros(end - start, np.int16)
    for position, samples in blocks:
        first, last = max(position, start), min(position + len(samples), end)
        if first < last:
            whole[first - start : last - start] = samples[first - position : last - position]
    return b"" if _is_silent(whole) else whole.tobytes()


def _is_silent(samples: np.ndarray) -> bool:
    return bool(samples.min(initial=0) >= -SILENCE and samples.max(initial=0) <= SILENCE)


class Mixer:
    """Makes two channels one. A miswired microphone inverts one of them, and their sum would then be silence."""

    def __init__(self) -> None:
        self._powers = np.zeros(2)  # of late, in the channels' sum and in their difference

    def mono(self, samples: np.ndarray) -> np.ndarray:
        left, right = samples[::2].astype(np.float32), samples[1::2].astype(np.float32)
        mixes = np.stack([left + right, left - right]) / 2
        self._powers = FADE * self._powers + np.square(mixes).sum(1)
        return mixes[int(self._powers[1] > INVERTED * self._powers[0])].astype(np.int16)


def read_blocks(
    path: Path, track: int, is_wanted: Callable[[float], bool], rate: int = SAMPLE_RATE, layout: str = "mono"
) -> Generator[Block, None, None]:
    """The channels' samples alternate."""
    position, form, tried, mixer = 0, None, 0, Mixer()
    for time, packet in tracks.timed_packets(path, "audio", track):
        if packet.stream.codec_context is None:
            raise UnreadableError("there is no decoder for its sound")
        if not is_wanted(time):
            continue
        tried += 1
        if packet.pts is not None and abs(time - position / rate) > DRIFT:
            position = round(time * rate)
        for frame in video.decode_packet(packet.stream, packet):
            if form != (form := (frame.format.name, frame.layout.name, frame.sample_rate)):
                is_mixed_here = layout == "mono" and frame.layout.nb_channels == 2
                resampler = av.AudioResampler("s16", "stereo" if is_mixed_here else layout, rate)
            frame.pts = None
            for converted in resampler.resample(frame):
                samples = converted.to_ndarray()[0]
                yield position, mixer.mono(samples) if is_mixed_here else samples
                position += converted.samples
    if form is None and tried > FIRST_PACKETS:
        raise UnreadableError("none of its sound can be decoded")
