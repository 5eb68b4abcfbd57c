"""Frames that are decoded by several codecs, shrunk early or only sampled are those of the plain way."""

import gc
import threading
import time
from fractions import Fraction

import av
import numpy as np
import psutil
import pytest
from PIL import Image

from models.conversation import Attachment
from models.media import changes
from models.media.decode import change, groups, pixels, video
from models.media.decode.pixels import Cutter
from models.media.loader import MediaLoader
from models.media.source import View
from models.settings import Settings
from models.utils.cache import Cache
from tests.support import camera, stock
from tests.support.clips import clip, photo, read_card
from tests.support.harness import LOADER
from tests.support.program import until

NEVER = threading.Event()
B_FRAMES = {"x264-params": "bframes=3:b-adapt=0:scenecut=0"}


def opened(path, loader=LOADER):
    return loader.open(0, Attachment(path, path.name), NEVER)


def decoded(path, frames, convert=lambda frame, _: frame.to_ndarray()):
    return groups.decode(path, video.probe(path, 1e6), frames, convert, (96, 64))


def every_frame(path):
    with av.open(str(path)) as container:
        return [frame.to_ndarray() for frame in container.decode(video=0)]


@pytest.mark.parametrize("cores", [1, 4])
@pytest.mark.parametrize(
    ("name", "how"),
    [
        ("a.mp4", {"options": B_FRAMES}),
        ("a.ts", {"options": {"x264-params": "open-gop=1:bframes=3:b-adapt=0:scenecut=0"}, "start": 600}),
        ("a.mkv", {"codec": "libx265", "options": {"x265-params": "log-level=none"}}),
        ("layers.mp4", {"codec": "libx265", "options": {"x265-params": "log-level=none:temporal-layers=3"}}),
        ("a.webm", {"codec": "libvpx-vp9"}),
    ],
)
def test_any_number_of_codecs_give_the_pixels_of_decoding_every_frame(tmp_path, monkeypatch, name, how, cores):
    monkeypatch.setattr(groups, "CORES", cores)
    monkeypatch.delattr(groups.Codec, "nearest")
    whole = every_frame(path := clip(tmp_path / name, 8, **how))
    for frames in ([*range(80)], [*range(1, 80, 5)], [0, 0, 23, 24, 79], [46]):
        assert np.array_equal(list(decoded(path, frames)), [whole[frame] for frame in frames])


def test_frames_that_nothing_refers_to_are_left_out(tmp_path, monkeypatch):
    path, found, decode = clip(tmp_path / "a.mp4", 1.2, options=B_FRAMES), [], video.decode_packet
    frames = decoded(path, [11])
    monkeypatch.setattr(video, "decode_packet", lambda *both: found.extend(new := decode(*both)) or new)
    assert len(list(frames)) == 1 and len(found) <= 8


def test_a_damaged_group_costs_only_its_own_frames(tmp_path, monkeypatch):
    monkeypatch.setattr(groups, "CORES", 4)
    with av.open(str(path := clip(tmp_path / "a.mp4", 8, options=B_FRAMES))) as container:
        lost = [(packet.pos, packet.size) for packet in container.demux()][24:36]
    with path.open("r+b") as file:
        for place, size in lost:
            file.seek(place)
            file.write(b"\xff" * size)
    shown = list(decoded(path, [5, 15, 30, 50, 70], lambda frame, _: read_card(frame.to_image())))
    assert shown[:2] + shown[3:] == [0.5, 1.5, 5, 7] and 3 < shown[2] < 5


def test_few_groups_are_decoded_ahead_and_no_frame_is_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(groups, "CORES", 2)
    path, converted = clip(tmp_path / "a.mp4", 30, options=B_FRAMES), []
    frames = decoded(path, [*range(0, 300, 4)], lambda frame, _: converted.append(frame.pts))
    next(frames)
    frames.close()
    assert len(converted) <= 9  # three groups
    cutter = Cutter(video.probe(path, 1e6), (96, 64))
    gc.collect()
    gc.disable()
    try:
        assert len(list(pixels.read(path, cutter, [*range(0, 300, 4)]))) == 75
        assert sum(type(one) is av.VideoFrame for one in gc.get_objects()) < 10
    finally:
        gc.enable()


def test_a_paused_reader_stops_its_decoder_however_small_the_results(tmp_path):
    path, loader = clip(tmp_path / "a.mp4", 30), MediaLoader(Settings())
    try:
        frames = loader.frames(View(opened(path, loader), "video", 2, 2, 0, tuple(range(300))), NEVER)
        next(frames)
        [child] = loader._decoders._started
        until(lambda: child._inbox.qsize() >= 2)
        time.sleep(0.3)
        assert child._inbox.qsize() < 20 and not psutil.Process(child.process.pid).children()
        assert len(list(frames)) == 299
    finally:
        loader.close()


def test_the_change_pass_reports_between_its_blocks(monkeypatch):
    monkeypatch.setattr(change, "REPORT_SECONDS", -1)
    copies = [np.full((3, 18, 32), 40 if number < 3 else 200, np.uint8) for number in range(5)]
    assert list(change.find([*range(5)], copies)) == [(0, []), (1, []), (2, []), (3, []), (4, [3])]


def large_clip(path, layout, colorspace, color_range, degrees=0, pixel_aspect=1):
    picture = av.VideoFrame.from_image(Image.open(photo(path.with_suffix(".png"), size=(960, 540))))
    frame = picture.reformat(format=layout, dst_colorspace=colorspace, dst_color_range=color_range)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", rate=10, width=960, height=540, options={"preset": "ultrafast"})
        stream.pix_fmt = layout
        stream.codec_context.colorspace, stream.codec_context.color_range = frame.colorspace, frame.color_range
        stream.codec_context.sample_aspect_ratio = Fraction(pixel_aspect)
        stream.set_display_rotation(degrees)
        container.mux([*stream.encode(frame), *stream.encode()])
    return path


@pytest.mark.parametrize(
    "how",
    [
        ("yuv420p", "ITU709", "MPEG"),
        ("yuv420p", "ITU601", "MPEG", 90),
        ("yuv420p", "ITU709", "JPEG", 0, 2),
        ("yuv422p10le", "ITU709", "MPEG", -90),
    ],
)
def test_a_large_frame_is_stocks_but_for_rounding(tmp_path, how):
    """Stock's full-size conversion is itself a level or two dark, so both are also held against what was filmed."""
    media = opened(path := large_clip(tmp_path / "a.mp4", *how))
    degrees, source = how[3] if len(how) > 3 else 0, media.source
    [whole] = stock.pixels(path, View(media, "video", 960, 540, 0, (0,)).shown)
    upright = whole.rotate(degrees, expand=True)
    [same] = LOADER.frames(View(media, "video", *upright.size, 0, (0,)), NEVER)
    assert np.array_equal(same, upright)
    [small] = LOADER.frames(View(media, "video", *(size := (source.width // 5, source.height // 3)), 0, (0,)), NEVER)
    filmed = Image.open(path.with_suffix(".png")).rotate(degrees, expand=True)
    stocks, true = (np.asarray(one.resize(size, Image.Resampling.BICUBIC), int) for one in (upright, filmed))
    assert np.abs(small - stocks).mean() < 2.5 and np.abs(small - stocks).max() <= 8
    assert np.abs(small - true).mean() < np.abs(stocks - true).mean() + 0.5


def moving(first, last):
    """A square that crosses the picture again and again."""
    return [camera.Event(start, 0.1, speed=0.35) for start in range(first, last, 2)]


@pytest.mark.parametrize(
    ("events", "is_busy"),
    [
        (moving(0, 48), True),
        (moving(0, 32), False),
        ([camera.Event(start, speed=0.2, seconds=0.6) for start in range(0, 48, 8)], False),
        ([], False),
    ],
)
def test_a_sample_tells_busy_footage_from_a_clock_a_bush_and_some_events(tmp_path, events, is_busy):
    media = opened(camera.film(tmp_path / "a.mp4", 48, events, bush=(140, 280)))
    assert changes.is_busy(LOADER, Cache().of("user"), media, NEVER) == is_busy
