"""Decodes chosen frames of a video, and as few others as it can. Runs in the decoder process.

A group is the packets from a keyframe to the last one that its chosen frames need. Groups do not depend on one another,
so one reader of the file deals them out to several codecs, each in a thread. Every frame's time is checked. From the
first that is not the one wanted, as in a damaged file, one codec decodes the rest and leaves nothing out of a group.
"""

import bisect
import collections
import contextlib
import itertools
import math
import queue
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from ...process import CORES
from ..source import Source, UnreadableError
from . import video
from .video import SLACK

T = TypeVar("T")
Convert = Callable[[Any, float], T]  # takes a frame with its fields made one, and the shape of its pixels
Packets = Iterable[tuple[int, Any]]  # each with its number in the track
MOST_CODECS, MOST_THREADS = 8, 16
MEMORY = 768 << 20  # bytes for all the codecs, with the packets and the results of the groups under way
CODEC_BYTES = 16  # for each pixel of a frame: about ten frames
GROUPS_AHEAD = 1.5  # for each codec, so that one that is done early has another to go on with


class MissedFrameError(Exception):
    """A codec gave another frame than the one that was wanted, or none."""


@dataclass
class Group:
    entry: int  # the number of its first packet
    frames: list[int]
    unseen: set[int]  # the frames whose packets are still to come
    packets: list[tuple[int, Any]] = field(default_factory=list)


class Codec:
    def __init__(self, stream: Any, source: Source) -> None:
        self._stream = stream
        self._source = source
        self._stated, self._coded = stream.sample_aspect_ratio, stream.codec_context.sample_aspect_ratio
        self._can_skip = _can_skip(stream.codec_context)

    def exact(self, packets: Packets, frames: list[int], convert: Convert[T]) -> Iterator[T]:
        """Yields exactly these frames, and leaves out those that nothing refers to. Raises MissedFrameError."""
        self._stream.codec_context.flush_buffers()
        position, wanted = 0, set(frames) if self._can_skip else None
        for frame in self._decode(packets, lambda: frames[position], wanted):
            while self._has_reached(frame, frames[position]):
                if frame.is_corrupt or _frame_number(self._source, self._stream, frame.pts) != frames[position]:
                    raise MissedFrameError
                yield convert(*self._whole(frame))
                if (position := position + 1) == len(frames):
                    return
        raise MissedFrameError

    def nearest(self, packets: Packets, frames: list[int], convert: Convert[T]) -> Iterator[T]:
        """Yields these frames. One that cannot be decoded is replaced by the next that can."""
        position, frame, is_counted = 0, None, self._source.reader == "pyav-counting"
        for count, frame in enumerate(self._decode(packets, lambda: frames[position], None)):
            while count >= frames[position] if is_counted else self._has_reached(frame, frames[position]):
                yield convert(*self._whole(frame))
                if (position := position + 1) == len(frames):
                    return
        if frame is None:
            raise UnreadableError("none of its frames can be decoded")
        # The last packets of a torn file give no frame.
        yield from [convert(*self._whole(frame))] * (len(frames) - position)

    def _decode(self, packets: Packets, next_frame: Callable[[], int], wanted: set[int] | None) -> Iterator[Any]:
        """Passes over the packets before the next frame's keyframe. With `wanted`, only what those need is decoded."""
        context, skipped = self._stream.codec_context, False
        for number, packet in packets:
            if number < self._source.entries[next_frame()]:
                skipped = True
                continue
            if packet.is_corrupt and self._source.cut_off:  # its error would take the frames still in the decoder
                continue
            if skipped:
                context.flush_buffers()
                skipped = False
            if wanted is not None:
                is_needed = packet.pts is None or _frame_number(self._source, self._stream, packet.pts) in wanted
                context.skip_frame = "DEFAULT" if is_needed else "NONREF"
            yield from video.decode_packet(self._stream, packet)
        yield from video.decode_packet(self._stream, None)

    def _has_reached(self, frame: Any, wanted: int) -> bool:
        return (
            frame.pts is not None and _time(self._source, self._stream, frame.pts) >= self._source.times[wanted] - SLACK
        )

    def _whole(self, frame: Any) -> tuple[Any, float]:
        """The container's shape of a pixel outranks the codec's, until the codec's changes."""
        now = self._stream.codec_context.sample_aspect_ratio
        pixel_aspect = float((self._stated if now == self._coded or not self._coded else now) or 1)
        return video.deinterlace(frame) if video.is_interlaced_frame(frame, self._stream) else frame, pixel_aspect


def decode(path: Path, source: Source, frames: list[int], convert: Convert[T], size: tuple[int, int]) -> Iterator[T]:
    """Yields what `convert` makes of each of the frames, which is a picture of about `size`. Any thread may call it."""
    done = 0
    if frames and source.reader == "pyav":
        with contextlib.suppress(MissedFrameError):
            for result in _exactly(path, source, frames, convert, size):
                yield result
                done += 1
    if done < len(frames):
        with video.open_video(path, source.track) as (container, stream):
            yield from Codec(stream, source).nearest(_numbered(container, stream), frames[done:], convert)


def _exactly(path: Path, source: Source, frames: list[int], convert: Convert[T], size: tuple[int, int]) -> Iterator[T]:
    by_entry = ((entry, list(own)) for entry, own in itertools.groupby(frames, source.entries.__getitem__))
    groups = [Group(entry, own, set(own)) for entry, own in by_entry]
    count = codec_count(source, groups, size, path.stat().st_size)
    with contextlib.ExitStack() as stack:
        container, stream = stack.enter_context(video.open_video(path, source.track))
        packets = _numbered(container, stream)
        if count == 1:
            yield from Codec(stream, source).exact(packets, frames, convert)
            return
        idle: queue.SimpleQueue[Codec] = queue.SimpleQueue()
        for number in range(count):
            own = stack.enter_context(video.open_video(path, source.track))[1] if number else stream
            own.codec_context.thread_count = math.ceil(min(CORES, MOST_THREADS) / count)
            idle.put(Codec(own, source))

        def work(group: Group) -> Iterator[T]:
            codec = idle.get()
            try:
                yield from codec.exact(group.packets, group.frames, convert)
            finally:
                idle.put(codec)

        yield from _in_threads(map(work, _filled(groups, packets, source, stream)), count)


def codec_count(source: Source, groups: list[Group], size: tuple[int, int], file_bytes: int) -> int:
    """Counts the codecs that the groups can keep busy and that fit in memory. If few, each gets more threads."""
    lengths = [group.frames[-1] - source.group_of(group.frames[-1]).start + 1 for group in groups]
    packet_bytes = max(lengths) * file_bytes / len(source.times)
    result_bytes = max(len(group.frames) for group in groups) * size[0] * size[1] * 4
    each = CODEC_BYTES * source.width * source.height + GROUPS_AHEAD * (packet_bytes + result_bytes)
    return max(1, min(CORES, MOST_CODECS, sum(lengths) // max(lengths), int(MEMORY / each)))


def _numbered(container: Any, stream: Any) -> Packets:
    clock = video.timestamp_repair(container, stream)
    for number, packet in enumerate(video.packets(container, stream)):
        clock.restamp(packet)
        yield number, packet


def _filled(groups: list[Group], packets: Packets, source: Source, stream: Any) -> Iterator[Group]:
    """Yields each group with its packets. Two overlap where a frame is stored after the keyframe that follows it."""
    waiting, begun = collections.deque(groups), collections.deque[Group]()
    groups.clear()  # so that a group's packets are freed once it is decoded
    for number, packet in packets:
        if packet.has_sidedata("new_extradata") and number:  # the codec's settings change, and only one would be told
            raise MissedFrameError
        while waiting and waiting[0].entry <= number:
            begun.append(waiting.popleft())
        if len(begun) > 2:  # a frame's packet never came
            raise MissedFrameError
        for group in begun:
            group.packets.append((number, packet))
            if packet.pts is not None and not packet.is_discard:
                group.unseen.discard(_frame_number(source, stream, packet.pts))
        while begun and not begun[0].unseen:
            yield begun.popleft()
        if not (begun or waiting):
            return
    raise MissedFrameError


def _in_threads(iterators: Iterable[Iterator[T]], count: int) -> Iterator[T]:
    """Yields each iterator's results in turn, as they come. Only a few are run ahead, so a pause stops the threads."""
    started: collections.deque[Iterator[T]] = collections.deque()
    pool = ThreadPoolExecutor(count)
    try:
        for results in iterators:
            started.append(_start(pool, results))
            if len(started) >= GROUPS_AHEAD * count:
                yield from started.popleft()
        for results in started:
            yield from results
    finally:
        pool.shutdown(cancel_futures=True)


def _start(pool: ThreadPoolExecutor, iterator: Iterator[T]) -> Iterator[T]:
    results: queue.SimpleQueue[T | Future[None]] = queue.SimpleQueue()

    def run() -> None:
        for result in iterator:
            results.put(result)

    def take() -> Iterator[T]:
        while not isinstance(result := results.get(), Future):
            yield result
        result.result()

    pool.submit(run).add_done_callback(results.put)
    return take()


def _can_skip(context: Any) -> bool:
    """Whether the frames that are marked as referred to by nothing can be left out without changing the others.

    A field may be a packet of its own. In HEVC the mark holds only within a temporal layer, which `hvcC` counts.
    """
    if context.field_order > video.PROGRESSIVE:
        return False
    if context.name == "hevc":
        header = context.extradata or b""
        return len(header) > 21 and header[0] == 1 and header[21] >> 3 & 7 == 1
    return bool(context.name == "h264")


def _time(source: Source, stream: Any, stamp: int) -> float:
    base = stream.time_base
    return float(stamp * base.numerator / base.denominator - source.origin)


def _frame_number(source: Source, stream: Any, stamp: int) -> int:
    return bisect.bisect_left(source.times, _time(source, stream, stamp) - SLACK)
