"""Files as phones, cameras, recorders and editors save them, through the real decoder process."""

import contextlib
import io
import os
import shutil
import struct
import subprocess
import wave
import zlib
from fractions import Fraction

import av
import numpy as np
import pillow_heif
import psutil
import pytest
from PIL import Image, TiffImagePlugin

from models.conversation import Attachment
from models.errors import UserError
from models.media.fit.notes import describe
from models.media.kinds import MEDIA
from models.media.loader import MediaLoader
from models.media.source import View
from models.settings import Settings
from models.tasks.inputs import files_in
from tests.support.clips import card, clip, long_tiff, read_card
from tests.support.harness import LOADER, NEVER, look
from tests.support.program import is_gone

pillow_heif.register_heif_opener()


def check_clip(path, last=5.9, size=(96, 64), **options):
    """Upright, in its true shape, from its first frame to its last, and each frame at the time that it shows."""
    view, frames = look(path, **options)
    assert (view.width, view.height) == size and len(frames) == 5
    assert [read_card(frame) for frame in frames] == pytest.approx(view.timestamps, abs=0.01)
    assert (view.timestamps[0], view.timestamps[-1]) == pytest.approx((0, last), abs=0.01)
    assert not view.media.source.cut_off


@pytest.mark.parametrize(
    ("name", "how"),
    [
        ("h264.mp4", {}),
        ("open-gop.mp4", {"options": {"x264-params": "open-gop=1:bframes=3:b-adapt=0"}}),
        ("hevc.mov", {"codec": "libx265", "options": {"x265-params": "log-level=none"}}),
        ("10-bit.mp4", {"pixels": "yuv420p10le"}),
        ("av1.mp4", {"codec": "libsvtav1"}),
        ("vp9.webm", {"codec": "libvpx-vp9"}),
        ("browser.webm", {"codec": "libvpx", "container": {"live": "1"}}),
        ("fragmented.mp4", {"container": {"movflags": "frag_keyframe+empty_moov"}}),
        ("late.ts", {"start": 600}),
        ("late.mkv", {"start": 30}),
        ("camera.avi", {"codec": "mjpeg", "pixels": "yuvj420p"}),
        ("b-frames.avi", {}),
        ("xvid.avi", {"codec": "mpeg4"}),
        ("dvd.mpg", {"codec": "mpeg2video"}),
        ("prores.mov", {"codec": "prores", "pixels": "yuv422p10le"}),
        ("windows.wmv", {"codec": "wmv2"}),
        ("flash.flv", {}),
        ("raw.h264", {}),
    ],
)
def test_containers_and_codecs(name, how, tmp_path):
    check_clip(clip(tmp_path / name, 6, **how))


@pytest.mark.skipif(not hasattr(os, "sched_getscheduler"), reason="this system has no scheduling policies")
def test_making_a_clip_leaves_the_tests_at_ordinary_priority(tmp_path):
    clip(tmp_path / "av1.mp4", 1, codec="libsvtav1")
    assert os.sched_getscheduler(0) != os.SCHED_FIFO


@pytest.mark.parametrize(
    ("stored", "degrees", "mirrored"),
    [
        (Image.ROTATE_90, -90, False),
        (Image.ROTATE_270, 90, False),
        (Image.ROTATE_180, 180, False),
        (Image.FLIP_LEFT_RIGHT, 0, True),
    ],
)
def test_a_phones_rotation(stored, degrees, mirrored, tmp_path):
    check_clip(
        clip(tmp_path / "phone.mp4", 6, turn=stored, prepare=lambda s: s.set_display_rotation(degrees, hflip=mirrored))
    )


def test_non_square_pixels(tmp_path):
    def widen(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)

    check_clip(clip(tmp_path / "wide.mp4", 6, prepare=widen), size=(192, 64))


def test_a_variable_frame_rate(tmp_path):
    check_clip(clip(tmp_path / "screen.mp4", times=[0, 0.1, 0.2, 0.3, 7, 7.1, 20, 20.5, 31]), last=31)


def test_trimmed_without_encoding_again(tmp_path):
    with av.open(str(clip(tmp_path / "whole.mp4", 6))) as source, av.open(str(tmp_path / "trim.mp4"), "w") as target:
        stream = target.add_stream_from_template(source.streams.video[0])
        for packet in (packet for packet in source.demux() if packet.size):
            shift = int(2 / packet.time_base)  # between keyframes, so an edit list hides the frames before it
            packet.pts, packet.dts, packet.stream = packet.pts - shift, packet.dts - shift, stream
            target.mux(packet)
    view, frames = look(tmp_path / "trim.mp4")
    assert (view.timestamps[0], view.timestamps[-1]) == pytest.approx((0, 3.9))
    assert [read_card(frame) - 2 for frame in frames] == pytest.approx(view.timestamps)


@pytest.mark.parametrize(("name", "how"), [("a.mp4", {"container": {"movflags": "faststart"}}), ("a.mkv", {})])
def test_a_clip_that_is_cut_off_is_used_up_to_the_cut(name, how, tmp_path):
    data = clip(tmp_path / name, 30, **how).read_bytes()
    (tmp_path / name).write_bytes(data[: len(data) * 2 // 3])
    view, frames = look(tmp_path / name)
    assert 12 < view.timestamps[-1] < 22
    assert [read_card(frame) for frame in frames] == pytest.approx(view.timestamps, abs=0.01)
    assert f"'{name}' is cut off at 0:" in describe(view)[-1]


def joined(tmp_path, name, *parts):
    """As `cat` joins them."""
    (tmp_path / name).write_bytes(
        b"".join(clip(tmp_path / f"{n}{name}", **how).read_bytes() for n, how in enumerate(parts))
    )
    return tmp_path / name


@pytest.mark.parametrize(("first", "second"), [(0, 0), (0, 3600), (3600, 0), (10, 11), (0, 3)])
@pytest.mark.parametrize(("name", "codec"), [("a.ts", "libx264"), ("a.ts", "mpeg2video"), ("a.mpg", "mpeg2video")])
def test_a_clock_that_restarts_or_jumps_goes_steadily_on(tmp_path, name, codec, first, second):
    path = joined(tmp_path, name, {"start": first, "codec": codec}, {"start": second, "codec": codec})
    view, frames = look(path, count=12)
    source = view.media.source
    assert (len(source.times), source.duration, source.cut_off) == (60, pytest.approx(6, abs=0.25), False)
    assert [read_card(frame) for frame in frames] == pytest.approx([frame % 30 / 10 for frame in view.frames])
    assert sum(frame < 30 for frame in view.frames) == 6
    if name == "a.ts":  # an MPEG-PS stamps too few of these small frames to tell
        assert ("restarts or jumps" in describe(view)[-1]) == ((first, second) != (0, 3))


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_a_long_pause_keeps_its_length_and_is_given_no_frames_of_its_own(tmp_path, name):
    view, frames = look(clip(tmp_path / name, times=[start + n / 10 for start in (0, 400) for n in range(30)]), count=8)
    assert [read_card(frame) for frame in frames] == pytest.approx(view.timestamps)
    assert np.diff(view.frames).min() > 1 and np.diff(view.frames).max() < 12 and view.timestamps[-1] == 402.9


def test_a_slow_time_lapse_has_no_breaks(tmp_path):
    check_clip(clip(tmp_path / "lapse.ts", times=range(0, 180, 20)), last=160)


@pytest.mark.parametrize("codec", ["libx264", "mpeg2video"])
def test_each_frame_keeps_its_shape_when_the_camera_is_turned(tmp_path, codec):
    sizes = ({"size": (320, 180), "codec": codec}, {"size": (180, 320), "start": 3, "codec": codec})
    _, [before, after] = look(joined(tmp_path, "turned.ts", *sizes), count=2)
    left, _, right, _ = after.point(lambda value: 255 * (value > 60)).getbbox()
    assert before.size == after.size == (320, 180) and right - left == pytest.approx(180 * 180 / 320, abs=3)
    assert (read_card(before), read_card(after.crop((left, 0, right, 180)))) == (0, 2.9)


@pytest.mark.parametrize("kind", ["TIFF", "HEIF"])
def test_every_page_is_a_picture(kind, tmp_path):
    first, *rest = (card(tenths, (192, 64 + 8 * tenths)) for tenths in (1, 2, 3))
    first.save(tmp_path / "scan", kind, save_all=True, append_images=rest)
    pages = LOADER.open(0, Attachment(tmp_path / "scan", "scan"), NEVER).page_by_page()
    views = [View(page, "image", page.source.width, page.source.height, 0) for page in pages]
    assert [(view.height, read_card(*LOADER.frames(view, NEVER))) for view in views] == [
        (72, 0.1),
        (80, 0.2),
        (88, 0.3),
    ]


def test_a_tiffs_thumbnail_is_no_page_and_too_many_pages_are_refused(tmp_path):
    with TiffImagePlugin.AppendingTiffWriter(tmp_path / "a.tif", new=True) as file:
        for size, reduced in (((48, 16), 1), ((192, 64), 0)):
            card(42, size).save(file, "TIFF", tiffinfo={254: reduced})
            file.newFrame()
    view, [picture] = look(tmp_path / "a.tif")
    assert (len(view.media.page_by_page()), picture.size) == (1, (192, 64))
    with pytest.raises(UserError, match="it has over 2000 pages"):
        look(long_tiff(tmp_path / "book.tif", 2001))


def test_one_frame(tmp_path):
    view, frames = look(clip(tmp_path / "one.mp4", 0.1))
    assert (view.timestamps, [read_card(frame) for frame in frames]) == ([0], [0])


@pytest.mark.parametrize(
    "name", ["8点20-8点24.mp4", "concat:a|b.mp4", "-i %03d $(x) 'q'.MP4", "no extension", "clip.jpg"]
)
def test_any_file_name(name, files, tmp_path):
    check_clip(shutil.copy(files["clip"], tmp_path / name), size=(112, 84))


@pytest.mark.parametrize("name", ["a.gif", "a.webp", "a.png"])
def test_an_animation_is_a_video(name, tmp_path):
    first, *rest = (card(tenths, (96, 64)) for tenths in range(0, 30, 2))
    first.save(tmp_path / name, save_all=True, append_images=rest, duration=200, lossless=True)
    check_clip(tmp_path / name, last=2.8)


def test_decord_reads_the_same_frames_and_names_the_way_out_where_it_cannot(files, tmp_path):
    pytest.importorskip("decord", reason="it has no wheel for this machine")
    with contextlib.closing(MediaLoader(Settings(video_reader="decord"))) as loader:
        check_clip(files["clip"], size=(112, 84), loader=loader)
        with pytest.raises(UserError, match="use --video-reader pyav"):
            look(clip(tmp_path / "av1.mp4", 1, codec="libsvtav1"), loader=loader)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "AVIF", "HEIF", "TIFF"])
@pytest.mark.parametrize(("orientation", "stored"), [(6, Image.ROTATE_90), (2, Image.FLIP_LEFT_RIGHT)])
def test_pictures_are_upright_whatever_their_extension(kind, orientation, stored, tmp_path):
    (exif := Image.Exif())[0x0112] = orientation
    card(42, (192, 64)).transpose(stored).save(tmp_path / "photo.mp4", kind, exif=exif.tobytes())
    view, [picture] = look(tmp_path / "photo.mp4")
    assert (view.kind, view.width, view.height, read_card(picture)) == ("image", 192, 64, 4.2)


def test_a_phones_second_picture_is_no_animation(tmp_path):
    card(42, (192, 64)).save(tmp_path / "a.jpg", "MPO", save_all=True, append_images=[card(1, (96, 32))])
    view, [picture] = look(tmp_path / "a.jpg")
    assert (view.kind, read_card(picture)) == ("image", 4.2)


@pytest.mark.parametrize(
    ("name", "picture", "colour"),
    [
        ("cmyk.jpg", Image.new("RGB", (8, 8), (200, 30, 30)).convert("CMYK"), (200, 30, 30)),
        ("16-bit.png", Image.fromarray(np.full((8, 8), 32896, np.uint16)), (128, 128, 128)),
        ("float.tiff", Image.fromarray(np.full((8, 8), 0.5, np.float32)), (128, 128, 128)),
        ("clear.png", Image.new("RGBA", (8, 8), (0, 0, 0, 0)), (255, 255, 255)),
        ("half.png", Image.new("LA", (8, 8), (0, 128)), (127, 127, 127)),
        ("clear.gif", Image.new("RGBA", (8, 8), (0, 0, 0, 0)), (255, 255, 255)),
    ],
)
def test_colours(name, picture, colour, tmp_path):
    picture.save(tmp_path / name)
    assert look(tmp_path / name)[1][0].getpixel((4, 4)) == pytest.approx(colour, abs=3)


def sound():
    with wave.open(data := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
        file.writeframes(bytes(16000))
    return data.getvalue()


def enormous_png():
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 60000, 60000, 8, 2, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(bytes(1000))) + chunk(b"IEND", b"")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (lambda files: b"", "it is empty"),
        (lambda files: sound(), "sound but no picture"),
        (lambda files: b"Dear diary, " * 500, "not a picture or a video"),
        (lambda files: files["clip"].read_bytes()[:1500], "cut off"),
        (lambda files: files["huge"][0].read_bytes()[:5000], "damaged"),
        (lambda files: enormous_png(), "3,600,000,000 pixels, and the limit is 250,000,000"),
        (lambda files: f"ffconcat version 1.0\nfile {files['clip']}\n".encode(), "not a picture or a video"),
        (
            lambda files: f"#EXTM3U\n#EXT-X-TARGETDURATION:6\n#EXTINF:6,\n{files['clip']}\n".encode(),
            "not a picture or a video",
        ),
    ],
)
def test_a_file_that_cannot_be_used_is_refused_by_its_name(content, cause, files, tmp_path):
    (tmp_path / "holiday.mp4").write_bytes(content(files))
    with pytest.raises(UserError, match=f"'holiday.mp4' cannot be used: .*{cause}"):
        look(tmp_path / "holiday.mp4")


@pytest.mark.parametrize(
    ("limit", "said"), [({"max_duration": 60}, "longer than 1:00"), ({"max_upload": 2048}, "2.0 KiB")]
)
def test_limits(limit, said, files):
    with contextlib.closing(MediaLoader(Settings(**limit))) as loader, pytest.raises(UserError, match=said):
        look(files["long"], loader=loader)


def test_a_decoder_that_hangs_is_killed_and_replaced(files):
    before = set(psutil.Process().children())
    with contextlib.closing(MediaLoader(Settings(hang_timeout=1))) as loader:
        look(files["photo"], loader=loader)
        [decoder] = set(psutil.Process().children()) - before
        decoder.suspend()
        with pytest.raises(UserError, match=r"'clip\.mp4' cannot be used: its decoder hung"):
            look(files["clip"], loader=loader)
        assert is_gone(decoder)
        check_clip(files["clip"], size=(112, 84), loader=loader)


@pytest.mark.parametrize(
    ("name", "how"),
    [
        ("a.ts", "-c:v mpeg2video -q:v 2 -flags +ilme+ildct"),
        ("a.mp4", "-c:v libx264 -preset ultrafast -flags +ilme+ildct"),
        ("a.dv", "-pix_fmt yuv420p"),
        ("a.mov", "-c:v rawvideo -pix_fmt uyvy422 -field_order tt"),
    ],
)
def test_interlaced_video_shows_one_copy_of_what_moves(tmp_path, name, how):
    """A square of 64 pixels moves by 100 from each field to the next."""
    scene = "color=s=720x576:r=50:d=0.12[a];color=white:s=64x64:r=50[b];[a][b]overlay=5000*t:256:shortest=1"
    command = ["ffmpeg", "-v", "error", "-f", "lavfi", "-i", scene + ",interlace=lowpass=0", *how.split(), name]
    subprocess.run(command, cwd=tmp_path, check=True)
    view, frames = look(tmp_path / name)
    for frame in frames:
        square = np.asarray(frame.convert("L"))[260:316]
        columns = square.max(axis=0) > 60
        assert columns.sum() == pytest.approx(64 * view.width / 720, abs=4) and square[:, columns].mean() > 235


def test_a_folder_gives_all_that_can_be_read_and_names_the_rest(tmp_path):
    picture = card(0, (96, 64))
    for name, kind in {
        "a.HIF": "HEIF",
        "b.jpe": "JPEG",
        "c": "PNG",
        "d.pnm": "PPM",
        "e.ai": "PDF",
        "x.THM": "JPEG",
    }.items():
        picture.save(tmp_path / name, kind)
    for name, kind in {"f.insv": "mp4", "g.TOD": "mpegts", "h.MOD": "vob", "i.divx": "avi", "y.LRV": "mp4"}.items():
        clip(tmp_path / name, 1, format=kind)
    (tmp_path / "z.zip").write_bytes(b"PK\x03\x04\0\0")
    (tmp_path / "a.txt").write_text("BMW, " + "G" * 500)
    (tmp_path / "a.xmp").write_text("<x/>", "utf-16")
    found = list(files_in(tmp_path, MEDIA, others := []))
    assert [path.stem for path in found] == [*"abcdefghi"] and [path.stem for path in others] == [*"xyz"]
    assert [path.stem for path in files_in(tmp_path, {"video"})] == [*"fghi"]
    assert all(LOADER.open(0, Attachment(path, path.name), NEVER).source.width for path in found)
