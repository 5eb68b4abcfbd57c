"""Follows one camera as it records, and picks the frames that a model should see. Runs in a process of its own.

A stream is decoded as it arrives, and not from its segments, since a segment can end only at a keyframe, and those may
be ten seconds apart. Times are seconds since the epoch.
"""

import collections
import contextlib
import io
import itertools
import math
import os
import queue
import threading
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
from av.video.reformatter import Interpolation
from PIL import Image

from ...errors import UserError
from ...process import heartbeat
from ..selection import SAMPLE_SECONDS
from ..source import Source, shrink
from . import change, pixels, video
from .metadata import SIDEWAYS

STEPS = (0.8, 1.6)  # seconds between picks while things change. A thing that comes in is seen better a little later
POLL_SECONDS = 2.0  # between two polls without a pick
PREVIEW_PIXELS = 480 * 270
TIMEOUT = 8.0  # without an answer or a packet, after which a stream is taken to be gone
FROZEN_SECONDS, NOISY_SAMPLES = 60.0, 20  # a picture that had noise is frozen once it has had none for so long
BACKLOG_SECONDS = 30.0  # of packets that may wait to be decoded
OPEN_SECONDS = 15.0  # for which a file that has stopped growing is waited for
STREAM_OPTIONS = {
    "rtsp_transport": "tcp",
    "analyzeduration": "1000000",
    "protocol_whitelist": "rtsp,rtsps,rtp,udp,tcp,tls,http,https,crypto",
}
SEGMENT_OPTIONS = {"live": "1", "cluster_time_limit": "250", "flush_packets": "1"}  # so that it can be read as it grows
MILLISECOND = Fraction(1, 1000)
Timed = tuple[float, Any]


@dataclass
class Poll:
    """How far a camera has been looked through."""

    time: float
    picture: Image.Image | None = None  # a frame that the model should see
    is_first: bool = False  # of this process, and so picked whether or not it is a change
    changes: list[float] = field(default_factory=list)  # since the poll before
    lost_since: float | None = None  # the time of the last frame, if some after it were lost
    preview: Image.Image | None = None


class Follower:
    """It keeps its picture of the scene from one file to the next, and across a dropped connection."""

    def __init__(self) -> None:
        self._detector = change.LiveDetector()
        self._scaler = pixels.Scaler()
        self._last_copy: Any = None
        self._has_picked = False
        self._noisy = 0  # samples that differed from the one before, and were no change
        self._differed_at = time.monotonic()
        self._has_next = threading.Event()

    def configure(self, most_pixels: int, has_previews: bool) -> None:
        self._most_pixels = most_pixels
        self._has_previews = has_previews

    def move_on(self) -> None:
        """Tells it that another file is waiting, so that it does not wait for this one to grow."""
        self._has_next.set()

    def length(self, path: Path) -> Poll:
        return Poll(video.probe(path, math.inf).duration)

    def file(self, path: Path, start: float, after: float, has_next: bool) -> Iterator[Poll]:
        """Follows a file that begins at `start`, from its second `after`, for as long as it grows."""
        if not has_next:
            self._has_next.clear()
        with GrowingFile(path, self._has_next) as file, video.open_file(file) as (container, stream):
            stream.thread_type = "SLICE"  # frames in threads would be held back while the file waits
            file.waits = math.isfinite(after) and not has_next
            packets = _from_keyframe(_timed(container, stream, after), after)
            yield from self._polls(stream, ((start + at, packet) for at, packet in packets), start + after)

    def stream(self, url: str, folder: Path, segment_seconds: float, kept_seconds: float) -> Iterator[Poll]:
        """Follows a stream until it fails, and copies it into segments. FFmpeg's own errors would quote the address."""
        stopped = threading.Event()
        try:
            with av.open(url, options=STREAM_OPTIONS, timeout=TIMEOUT, metadata_errors="ignore") as container:
                if not container.streams.video:
                    raise UserError("it has no picture")
                waiting: queue.SimpleQueue[Timed | Exception] = queue.SimpleQueue()
                segments = Segments(folder, segment_seconds, kept_seconds)
                reader = threading.Thread(target=_read, args=(container, segments, waiting, stopped))
                reader.start()
                try:
                    for poll in self._polls(container.streams.video[0], _taken(waiting), -math.inf, is_live=True):
                        if self._noisy >= NOISY_SAMPLES and time.monotonic() - self._differed_at > FROZEN_SECONDS:
                            raise UserError("its picture is frozen")
                        yield poll
                finally:
                    stopped.set()
                    reader.join()
        except (av.error.HTTPUnauthorizedError, av.error.HTTPForbiddenError):
            raise UserError("it refuses the user's name or the password", "forbidden") from None
        except av.error.ExitError:
            raise UserError("its stream has ended, or sends nothing") from None
        except (av.FFmpegError, OSError) as error:
            raise UserError("{cause}", cause=str(error.strerror).lower()) from None

    def _polls(self, stream: Any, packets: Iterable[Timed], after: float, is_live: bool = False) -> Iterator[Poll]:
        """A change is picked at once, then at each step, and once more as it comes to rest."""
        picked = polled = -math.inf
        picks = 0
        is_owed = False
        poll = Poll(0.0)
        frame = None
        copies = ((sample, self._small_copy(sample.frame)) for sample in _samples(_decoded(stream, packets)))
        for (at, frame, lost_since), is_change in self._detector.judge(copies):
            poll.time = at
            poll.lost_since = lost_since if is_live else None
            self._noisy -= is_change
            if at <= after:
                continue
            is_first, self._has_picked = not self._has_picked, True
            if is_change:
                poll.changes.append(at)
                picks = picks if at - picked < 2 * STEPS[-1] else 0
            is_due = at - picked > STEPS[picks > 1] - SAMPLE_SECONDS / 2
            if is_first or (is_change and is_due) or (is_owed and not is_change):
                poll.picture = self._picture(stream, frame, self._most_pixels)
                poll.is_first = is_first
                picked = at if is_change or is_owed else picked
                picks += 1
            is_owed = is_change and not poll.picture
            if poll.picture or poll.lost_since or at - polled >= POLL_SECONDS:
                poll.preview = self._picture(stream, frame, PREVIEW_PIXELS) if self._has_previews else None
                yield poll
                polled = at
                poll = Poll(at)
        if frame is not None:
            poll.picture = self._picture(stream, frame, self._most_pixels) if is_owed else None
            poll.preview = self._picture(stream, frame, PREVIEW_PIXELS) if self._has_previews else None
            yield poll
        if is_live:
            raise UserError("its stream has ended, or sends nothing")

    def _small_copy(self, frame: Any) -> Any:
        size = change.small_size(frame.width, frame.height) if self._last_copy is None else self._last_copy.shape[:0:-1]
        copy = self._scaler.array(frame, size, "yuv444p", Interpolation.AREA).copy()
        if not np.array_equal(copy, self._last_copy):
            self._noisy += 1
            self._differed_at = time.monotonic()
        self._last_copy = copy
        return copy

    @staticmethod
    def _picture(stream: Any, frame: Any, most: int) -> Image.Image:
        aspect = float(stream.sample_aspect_ratio or 1)
        size = round(frame.width * aspect), frame.height
        source = Source(*(size[::-1] if video.turn_of(frame) in SIDEWAYS else size), "pyav")
        return pixels.converter(pixels.Cutter(source, shrink(source.width, source.height, most)))(frame, aspect)


class Sample(NamedTuple):
    time: float
    frame: Any
    lost_since: float | None  # the time of the last frame before some that are missing


def _samples(frames: Iterable[Timed]) -> Iterator[Sample]:
    """Gives a frame every SAMPLE_SECONDS, and the last one."""
    sampled = -math.inf
    step = math.inf
    last: Sample | None = None
    for at, frame in frames:
        is_lost = last is not None and at - last.time > max(2.0, 4 * step)
        step = at - last.time if last else step
        last = Sample(at, frame, last.time if last and is_lost else None)
        if at - sampled >= SAMPLE_SECONDS - 1e-3:
            sampled = at
            yield last
    if last and last.time != sampled:
        yield last


def _decoded(stream: Any, packets: Iterable[Timed]) -> Iterator[Timed]:
    """Frames come out in their order, so each has the earliest of the times that are still to come."""
    times: list[float] = []
    for at, packet in itertools.chain(packets, [(math.inf, None)]):
        times = sorted([*times, at])[-16:]  # which forgets the packets that gave no frame
        if packet is not None and packet.is_keyframe:
            times = [one for one in times if one > at - 1]
        for frame in video.decode_packet(stream, packet):
            if times and (first := times.pop(0)) < math.inf:
                yield first, frame


class GrowingFile(io.FileIO):
    """Once it `waits`, a read at its end waits for the recorder to write more."""

    waits = False

    def __init__(self, path: Path, has_next: threading.Event) -> None:
        super().__init__(path)
        self._has_next = has_next

    def read(self, size: int | None = -1, /) -> bytes:
        while not (data := super().read(size)) and self.waits:
            heartbeat()
            if time.time() - os.fstat(self.fileno()).st_mtime > OPEN_SECONDS or self._has_next.wait(0.1):
                return super().read(size)
        return data


def _timed(container: Any, stream: Any, after: float) -> Iterator[Timed]:
    """Gives a file's packets with their seconds from its first frame. The last is left out, since it may be torn."""
    origin = stream.start_time
    if 30 < after < math.inf and origin is not None and container.format.name.startswith(("mov", "matroska")):
        container.seek(origin + int((after - 1) / stream.time_base), stream=stream)
    clock = video.timestamp_repair(container, stream)
    rate = float(stream.codec_context.framerate or stream.average_rate or 25)
    for number, (packet, _) in enumerate(itertools.pairwise(video.packets(container, stream))):
        clock.restamp(packet)
        origin = packet.pts if origin is None else origin
        yield (number / rate if packet.pts is None else float((packet.pts - origin) * stream.time_base)), packet


def _from_keyframe(packets: Iterable[Timed], after: float) -> Iterator[Timed]:
    """Passes over the groups that end before a time, without decoding them."""
    group: list[Timed] = []
    rest = iter(packets)
    for at, packet in rest:
        if packet.is_keyframe and at <= after:
            group.clear()
        group.append((at, packet))
        if at > after:
            break
    yield from group
    yield from rest


class Segments:
    """A stream's copy, in files that each begin at a keyframe and are named for their time."""

    def __init__(self, folder: Path, seconds: float, kept_seconds: float) -> None:
        self._folder, self._seconds, self._kept_seconds = folder, seconds, kept_seconds
        self._file: Any = None
        self._began = -math.inf
        self._paths = collections.deque(sorted(folder.glob("*.mkv")))

    def add(self, at: float, packet: Any) -> None:
        """A disk that is full costs the copy, and not the watch. Each keyframe then tries again."""
        is_picture = packet.stream.type == "video"
        try:
            if is_picture and packet.is_keyframe and (not self._file or at - self._began >= self._seconds):
                self._begin(at, packet.stream)
            if self._file and at >= self._began and (stream := self._streams.get(packet.stream.index)):
                self._write(at, packet, stream)
        except (av.FFmpegError, OSError, ValueError):
            if is_picture:
                self.close()

    def _write(self, at: float, packet: Any, stream: Any) -> None:
        """The decoder's thread has the packet too, so the copy is another one with the same data."""
        copy = av.Packet(packet)
        copy.stream, copy.time_base, copy.is_keyframe = stream, MILLISECOND, packet.is_keyframe
        copy.pts = round(1000 * (at - self._began))
        self._written[stream.index] = copy.dts = min(copy.pts, self._written.get(stream.index, -2000) + 1)
        self._file.mux(copy)

    def _begin(self, at: float, picture: Any) -> None:
        self.close()
        self._paths.append(self._folder / f"{self._folder.name}_{at:.3f}.mkv")
        while len(self._paths) > 1 and segment_start(self._paths[1]) < at - self._kept_seconds:
            self._paths.popleft().unlink(missing_ok=True)
        self._began = at
        self._written: dict[int, int] = {}
        self._file = av.open(str(self._paths[-1]), "w", container_options=SEGMENT_OPTIONS)
        self._streams = {picture.index: self._file.add_stream_from_template(picture)}
        for sound in picture.container.streams.audio[:1]:
            with contextlib.suppress(ValueError):  # Matroska cannot hold its codec
                self._streams[sound.index] = self._file.add_stream_from_template(sound)

    def close(self) -> None:
        file, self._file = self._file, None
        with contextlib.suppress(av.FFmpegError, OSError):
            if file:
                file.close()


def segment_start(path: Path) -> float:
    return float(path.stem.rpartition("_")[2])


def _read(container: Any, segments: Segments, waiting: Any, stopped: threading.Event) -> None:
    """Reads and copies a stream, however far behind its decoding is. Too far behind, that resumes at a keyframe."""
    picture = container.streams.video[0]
    most = BACKLOG_SECONDS * min(float(picture.average_rate or 25), 60)
    is_skipping = True
    try:
        with contextlib.closing(segments):
            for at, packet in _on_the_wall_clock(container, picture):
                if stopped.is_set():
                    break
                segments.add(at, packet)
                if packet.stream is picture:
                    is_skipping = waiting.qsize() > (most / 2 if is_skipping else most) or (
                        is_skipping and not packet.is_keyframe
                    )
                    if not is_skipping:
                        waiting.put((at, packet))
        waiting.put(EOFError())
    except Exception as error:
        waiting.put(error)


def _on_the_wall_clock(container: Any, picture: Any) -> Iterator[Timed]:
    """Stamps space the packets, and their arrival sets the clock. Those that waited during the opening come at once."""
    clock = video.timestamp_repair(container, picture)
    has_stamps = "jpeg" not in container.format.name
    offset, earliest, corrected = None, math.inf, time.time()
    waited: list[Timed] = []
    for packet in container.demux(picture, *container.streams.audio[:1]):
        heartbeat()
        now = time.time()
        if packet.stream is picture:
            clock.restamp(packet)
        if not packet.size or (has_stamps and packet.pts is None and packet.stream is not picture):
            continue
        stamp = float((packet.pts or 0) * packet.time_base) if has_stamps else now
        waited.append((stamp, packet))
        if packet.stream is not picture or (offset is None and now - corrected < 0.2):
            continue
        if offset is None or abs(now - stamp - offset) > BACKLOG_SECONDS:
            offset = now - stamp
        earliest = min(earliest, now - stamp)
        if now - corrected > 60:  # a camera's clock drifts
            offset, earliest, corrected = offset + min(max(earliest - offset, -0.02), 0.5), math.inf, now
        yield from ((stamp + offset, packet) for stamp, packet in waited)
        waited.clear()


def _taken(waiting: "queue.SimpleQueue[Timed | Exception]") -> Iterator[Timed]:
    while not isinstance(taken := waiting.get(), EOFError):
        if isinstance(taken, Exception):
            raise taken
        yield taken
