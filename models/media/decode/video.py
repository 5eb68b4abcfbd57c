"""Opens and probes a video, through PyAV. Runs in the decoder process.

Headers misstate counts and durations, and seeks land late in some containers, so neither is relied on: one pass
over the packets gives every frame's true time, and groups.py then decodes only what a wanted frame needs.
"""

import bisect
import contextlib
import itertools
import struct
from array import array
from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any

import av
from av.sidedata.sidedata import SideDataContainer
from PIL import Image

from ... import limits
from ...process import heartbeat
from ...utils.units import format_time
from ..footage import start_time
from ..source import Source, UnreadableError
from .colour import Space
from .metadata import SIDEWAYS, Turn
from .timestamps import TimestampRepair, between_stamps, pauses

# Playlists and the like are left out: they name other files, or URLs.
CONTAINERS = "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,gif,mxf,dv,rm,nut,ivf,yuv4mpegpipe,h264,hevc,mpegvideo,m4v,dhav"
AUDIO_FILES = "mp3,wav,flac,aac"  # opened only to say what they are
SLACK = 1e-4  # seconds; less than any frame
TURNS = {  # by the signs of the display matrix
    (-1, 0, 0, 1): Turn.FLIP_LEFT_RIGHT,
    (1, 0, 0, -1): Turn.FLIP_TOP_BOTTOM,
    (-1, 0, 0, -1): Turn.ROTATE_180,
    (0, 1, -1, 0): Turn.ROTATE_270,
    (0, -1, 1, 0): Turn.ROTATE_90,
    (0, 1, 1, 0): Turn.TRANSPOSE,
    (0, -1, -1, 0): Turn.TRANSVERSE,
}

PROGRESSIVE = 1  # FFmpeg's field orders above this are interlaced


@contextlib.contextmanager
def open_video(path: Path, track: int | None = None, **options: str) -> Iterator[tuple[Any, Any]]:
    """The container, and its largest video track or the chosen one."""
    with path.open("rb") as file, open_file(file, track, **options) as opened:
        yield opened


@contextlib.contextmanager
def open_file(file: IO[bytes], track: int | None = None, **options: str) -> Iterator[tuple[Any, Any]]:
    options |= {"format_whitelist": f"{CONTAINERS},{AUDIO_FILES}", "protocol_whitelist": "none"}
    nameless = SimpleNamespace(read=file.read, seek=file.seek, tell=file.tell)  # so that FFmpeg goes by the content
    try:
        container = av.open(nameless, "r", container_options=options, metadata_errors="ignore")
    except av.FFmpegError:
        file.seek(4)
        if file.read(4) == b"ftyp":
            raise UnreadableError("it is cut off or damaged, and its index is missing") from None
        raise UnreadableError("it is not a picture or a video in a known format") from None
    with container:
        streams = [stream for stream in _video_tracks(container) if track in (None, stream.index)]
        if not streams and container.streams.audio:
            raise UnreadableError("it has sound but no picture")
        if not streams:
            raise UnreadableError("it has no picture")
        stream = max(streams, key=lambda s: s.width * s.height if s.codec_context else 0)
        if stream.codec_context is None:
            raise UnreadableError("there is no decoder for its codec")
        if (pixels := stream.width * stream.height) > limits.FRAME_PIXELS:
            raise UnreadableError(
                "it has {pixels:,} pixels, and the limit is {limit:,}", pixels=pixels, limit=limits.FRAME_PIXELS
            )
        stream.thread_type = "AUTO"
        yield container, stream


def _video_tracks(container: Any) -> list[Any]:
    return [one for one in container.streams.video if not one.disposition & av.stream.Disposition.attached_pic]


def packets(container: Any, *streams: Any) -> Iterator[Any]:
    with contextlib.suppress(av.FFmpegError):  # a file that is cut off ends here
        for packet in container.demux(*streams):
            heartbeat()
            if packet.size:
                yield packet


def decode_packet(stream: Any, packet: Any) -> list[Any]:
    heartbeat()
    try:
        return list(stream.codec_context.decode(packet))
    except av.FFmpegError:  # one damaged packet is no reason to lose the rest
        return []


def _first_frame(container: Any, stream: Any) -> Any:
    """Returns None if no frame can be decoded."""
    for packet in itertools.chain(packets(container, stream), [None]):
        if frames := decode_packet(stream, packet):
            return frames[0]
    return None


def timestamp_repair(container: Any, stream: Any, rate: float | None = None) -> TimestampRepair:
    return TimestampRepair(stream, bool(container.format.flags & av.format.Flags.ts_discont.value), rate)


def origin(path: Path) -> float:
    """The first frame's time on the file's own clock, which is the one that a browser plays by."""
    with open_video(path) as (container, stream):
        first = _first_frame(container, stream)
        return float(first.pts * stream.time_base) if first and first.pts else 0.0


def is_interlaced(path: Path) -> bool:
    with open_video(path) as (container, stream):
        first = _first_frame(container, stream)
        return first is not None and is_interlaced_frame(first, stream)


def is_interlaced_frame(frame: Any, stream: Any) -> bool:
    """An interlaced frame shows two moments, line by line. Some codecs mark it, and else the container tells."""
    return bool(frame.interlaced_frame or stream.codec_context.field_order > PROGRESSIVE)


def deinterlace(frame: Any) -> Any:
    """Shows the first field's moment alone. It needs no neighbouring frame, and keeps the detail of what is at rest."""
    graph = av.filter.Graph()
    source = graph.add_buffer(width=frame.width, height=frame.height, format=frame.format, time_base=Fraction(1))
    graph.link_nodes(source, graph.add("yadif"), graph.add("buffersink")).configure()
    graph.push(frame)
    graph.push(None)
    return graph.pull()


def probe(path: Path, longest: float, track: int | None = None) -> Source:
    with open_video(path, track) as (container, stream):
        if (first := _first_frame(container, stream)) is None:
            raise UnreadableError("none of its frames can be decoded")
        width, height = round(first.width * (stream.sample_aspect_ratio or 1)), first.height
        if turn_of(first) in SIDEWAYS:
            width, height = height, width
        is_srgb = Space.coded(first.color_primaries, first.color_trc).is_srgb
        step = 1 / float(stream.codec_context.framerate or stream.average_rate or 25)
        reordered = container.format.name == "avi" and stream.codec_context.has_b_frames
        is_sparse = container.format.name == "mpeg"  # which need not stamp every frame
        stamped = first.pts is not None and not reordered and not is_sparse
        origin = float(first.pts * stream.time_base) if stamped else 0.0
        stated = (container.duration or 0) / av.time_base
        created = start_time.in_metadata(container.metadata) or start_time.in_metadata(stream.metadata)
        others = tuple(one.index for one in _video_tracks(container) if one.index != stream.index and _is_footage(one))
    with open_video(path, track) as (container, stream):
        clock = timestamp_repair(container, stream)
        times, keys, length, damaged = _scan(container, stream, clock, origin, None if stamped else step, longest)
    if is_sparse and times:
        times = _sparse_times(path, track, len(times), step)
        _check_length(times[-1], longest)
    if not times:
        raise UnreadableError("none of its frames can be decoded")
    key_times = [time for time, _ in keys]
    entries = array("q", (keys[i - 1][1] if (i := bisect.bisect(key_times, t + SLACK)) else 0 for t in times))
    last_step = times[-1] - times[-2] if len(times) > 1 else step
    cut_off = damaged or (not clock.breaks and stated > length + max(1.0, 2 * last_step))
    reader = "pyav" if stamped else "pyav-counting"
    duration = times[-1] + min(last_step, 1.0)
    source = Source(width, height, reader, times, entries, origin, duration, cut_off, clock.breaks, pauses(times))
    return replace(source, is_srgb=is_srgb, created=created, track=track, other_tracks=others)


def _is_footage(stream: Any) -> bool:
    """A cover picture or a track of chapter thumbnails is no camera."""
    is_thumbnails = stream.disposition & (av.stream.Disposition.timed_thumbnails | av.stream.Disposition.still_image)
    return stream.codec_context is not None and stream.frames != 1 and not is_thumbnails


def _check_length(time: float, longest: float) -> None:
    if time > longest:
        raise UnreadableError(
            "it is longer than {limit}, the limit that {@max_duration} sets", limit=format_time(longest)
        )


def _sparse_times(path: Path, track: int | None, count: int, step: float) -> "array[float]":
    """Frames without a stamp lie evenly between those with one. FFmpeg would put them at the rate in the header."""
    stamps = {}
    with open_video(path, track, fflags="+nofillin") as (container, stream):
        clock = timestamp_repair(container, stream, 1 / step)
        for number, packet in enumerate(packets(container, stream)):
            clock.restamp(packet)
            if packet.pts is not None:
                stamps[number] = float((packet.pts if packet.dts is None else packet.dts) * stream.time_base)
    return between_stamps(stamps, count, step)


def _scan(
    container: Any, stream: Any, clock: TimestampRepair, origin: float, step: float | None, longest: float
) -> tuple["array[float]", list[tuple[float, int]], float, bool]:
    """Finds the frames' times, the keyframes' times and packets, the longest stream's end, and any torn end.

    With a `step`, the container's stamps are missing or in decoding order, and frames are counted instead.
    """
    times, keys, end, number, damaged = array("d"), [], 0.0, -1, False
    for packet in packets(container):
        if packet.pts is not None:
            end = max(end, float((packet.pts + (packet.duration or 0)) * packet.time_base))
        if packet.stream.index != stream.index:
            continue
        number += 1
        clock.restamp(packet)
        if step is None and packet.pts is None:
            continue
        time = round(number * step if step else float(packet.pts * stream.time_base) - origin, 6)
        _check_length(time, longest)
        if packet.is_keyframe and step is None:
            keys.append((time, number))
        damaged = packet.is_corrupt
        if is_shown := time > -SLACK and not packet.is_discard:  # a trimmed file keeps frames that it hides
            times.append(max(time, 0.0))
    if damaged and is_shown:  # only at the end is that a torn frame; the joint of two files is marked so too
        times.pop()
    return array("d", sorted(set(times))), sorted(keys), max(end, max(times, default=0.0)), damaged


def side_data(frame: Any, kind: str) -> bytes | None:
    """`frame.side_data` would make a reference cycle, which keeps the frame's pixels until the next collection."""
    found = SideDataContainer(frame).get(kind)  # type: ignore[call-arg]
    return None if found is None else bytes(found)


def turn_of(frame: Any) -> Image.Transpose | None:
    if (matrix := side_data(frame, "DISPLAYMATRIX")) is None:
        return None
    a, b, _, c, d = (round(value / 65536) for value in struct.unpack_from("5i", matrix))
    return TURNS.get(((a > 0) - (a < 0), (b > 0) - (b < 0), (c > 0) - (c < 0), (d > 0) - (d < 0)))
