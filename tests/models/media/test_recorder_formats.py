"""Files as recorders, dashcams, drones and cameras write them."""

import io
import struct
import threading
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from models.conversation import Attachment
from models.errors import UserError
from models.media.decode import sound, subtitles
from models.media.selection import frame_at
from models.media.source import View
from models.speech import files as speech_files
from tests.support import clips, program
from tests.support.harness import LOADER
from tests.support.watchman import Watchman, scan

NEVER = threading.Event()


def opened(path):
    return LOADER.open(0, Attachment(path, path.name), NEVER)


def picture_at(media, time=None):
    frames = () if time is None else (frame_at(media.source, time),)
    [picture] = LOADER.frames(View(media, "image", media.source.width, media.source.height, 0, frames), NEVER)
    return picture


def test_a_dahua_file_is_read(tmp_path):
    """Each frame lies between a header with its date and milliseconds, and a trailer."""
    data = b""
    with av.open(str(clips.clip(tmp_path / "a.h264", 4, format="h264", options={"bf": "0"}))) as raw:
        for number, packet in enumerate(one for one in raw.demux() if one.size):
            date = 26 << 26 | 1 << 22 | 15 << 17 | 8 << 12 | 20 << 6 | number // 10
            extra = bytes([0x80, 0, 96 // 8, 64 // 8, 0x81, 0, 8, 10]) if packet.is_keyframe else b""
            size, kind = 32 + len(extra) + packet.size, 0xFD if packet.is_keyframe else 0xFC
            head = struct.pack("<4sBBBBIIIHBB", b"DHAV", kind, 0, 0, 0, number, size, date, 100 * number, len(extra), 0)
            data += head + extra + bytes(packet) + struct.pack("<4sI", b"dhav", size)
    (path := tmp_path / "nvr" / "08.20.00-08.20.04[M][0@0][0].dav").parent.mkdir()
    path.write_bytes(data)
    assert clips.read_card(picture_at(opened(path), 2.5)) == 2.5
    with Watchman() as server:
        found = scan(server, tmp_path, path.parent)
    assert (found["duration"], found["files"][0]["clock"]) == (4, "08:20:00") and "cut off" not in str(found["notes"])


@pytest.mark.parametrize(("codec", "options"), [("libx264", {"bf": "0"}), ("libx264", {}), ("mpeg2video", {})])
def test_a_program_stream_whose_rate_falls_keeps_its_times(tmp_path, codec, options):
    times = [n / 10 for n in range(40)] + [4 + n / 2 for n in range(40)]
    media = opened(
        clips.clip(tmp_path / "a.mp4", size=(320, 240), times=times, codec=codec, format="mpeg", options=options)
    )
    assert clips.read_card(picture_at(media, 18)) == pytest.approx(18, abs=1)
    assert media.source.duration == pytest.approx(24, abs=1.1)


@pytest.mark.slow
def test_each_video_track_is_a_camera_and_a_chat_names_the_other(tmp_path):
    with av.open(str(path := tmp_path / "drive.mp4"), "w") as container:
        streams = [container.add_stream("libx264", rate=5, width=160, height=120) for _ in range(2)]
        for number in range(15):
            for is_rear, stream in enumerate(streams):
                pixels = np.full((120, 160, 3), 120, np.uint8)
                pixels[50:64, 70:84] = (220, 30, 30) if is_rear else 120
                frame = av.VideoFrame.from_ndarray(pixels)
                frame.pts, frame.time_base = number, Fraction(1, 5)
                container.mux(stream.encode(frame))
        for stream in streams:
            container.mux(stream.encode())
    with Watchman() as server:
        found = scan(server, tmp_path, path, "--find", "a red thing", "--clips", tmp_path / "clips")
        assert [one["camera"] for one in scan(server, tmp_path, path, "--camera", "track 2")["files"]] == ["track 2"]
        reply = program.run_json("ask", "What?", "--attach", path, "--backend", server.url, here=True)
    assert [one["camera"] for one in found["files"]] == ["track 1", "track 2"]
    assert [one["camera"] for one in found["matches"]] == ["track 2"] and "other video tracks (1)" in str(
        reply["notes"]
    )
    assert picture_at(opened(*(tmp_path / "clips").iterdir()), 1).getpixel((76, 56))[0] > 180


@pytest.mark.parametrize("sign", [1, -1])
def test_a_voice_is_heard_even_if_one_channel_is_inverted(tmp_path, sign):
    tone = (8000 * np.sin(np.arange(16000) / 5)).astype(np.int16)
    with av.open(str(path := tmp_path / "a.mkv"), "w") as container:
        video, audio = container.add_stream("libx264", 1, width=32, height=32), container.add_stream("flac", 16000)
        frame = av.AudioFrame.from_ndarray(np.stack([tone, sign * tone], 1).reshape(1, -1), "s16", "stereo")
        frame.sample_rate, frame.pts = 16000, 0
        container.mux([*video.encode(av.VideoFrame(32, 32, "yuv420p")), *video.encode()])
        container.mux([*audio.encode(frame), *audio.encode()])
    [samples] = sound.read(path, 0, [(0, 1)])
    assert np.frombuffer(samples, np.int16).std() == pytest.approx(tone.std(), rel=0.05)


@pytest.mark.parametrize(
    ("text", "count", "is_telemetry"),
    [
        ('<font size="28">FrameCnt: {n}, DiffTime: 33ms\n[iso: 100] [shutter: 1/240.0] [fnum: 2.8]</font>', 3, True),
        ("F/2.8, SS 320.5, ISO 100, EV 0, GPS (8.54{n}, 47.37, 19), D 3.1m, H 10.{n}m", 3, True),
        ("2026/01/15 08:20:{n} N47.37 E8.54 {n}km/h", 20, True),
        ("Line {n}", 20, False),
        ("We were home at 5, with 2 of the {n} boxes.", 2, False),
    ],
)
def test_a_cameras_readings_are_not_speech(tmp_path, text, count, is_telemetry):
    cues = (f"{n + 1}\n00:00:{n:02},000 --> 00:00:{n:02},900\n{text.format(n=n)}\n" for n in range(count))
    (path := tmp_path / "a.SRT").write_text("\n".join(cues))
    found = subtitles.read_file(path)
    assert (found.is_telemetry, len(found.cues)) == (is_telemetry, 0 if is_telemetry else count)


def test_ass_subtitles_beside_a_video_are_read(tmp_path):
    (tmp_path / "a.en.ass").write_text(
        "[Script Info]\nScriptType: v4.00+\n\n[Events]\n"
        "Format: Layer, Start, End, Style, Name, MarginL, MarginR, MarginV, Effect, Text\n"
        "Dialogue: 0,0:00:01.00,0:00:02.00,Default,,0,0,0,,{\\i1}Hello,\\Nyou\n"
    )
    [path] = speech_files.sidecars(clips.clip(tmp_path / "a.mp4"))
    assert [cue.text for cue in subtitles.read_file(path).cues] == ["Hello, you"]


def dng(path, preview):
    """A thumbnail first, and under it the sensor's pixels and any preview. The camera was held upright."""
    data = bytearray(b"II*\0\0\0\0\0")

    def directory(kind, size, photometric, compression, pixels, more=()):
        data.extend(pixels + b"\0" * (len(pixels) % 2))
        samples, start = 1 if photometric == 32803 else 3, len(data) - len(pixels) - len(pixels) % 2
        tags = {254: kind, 256: size[0], 257: size[1], 258: 8, 259: compression, 262: photometric, 273: start}
        tags |= {277: samples, 278: size[1], 279: len(pixels)}
        entries = sorted([*((tag, 1, value) for tag, value in tags.items()), *more])
        at = len(data)
        data.extend(struct.pack("<H", len(entries)))
        data.extend(b"".join(struct.pack("<HHII", tag, 4, count, value) for tag, count, value in entries) + b"\0" * 4)
        return at

    below = [directory(0, (1200, 800), 32803, 1, bytes(1200 * 800))] * 2
    if preview:
        picture = clips.card(7, (800, 1200)).transpose(Image.ROTATE_90)
        picture.save(jpeg := io.BytesIO(), "JPEG")
        coded = (6, 7, jpeg.getvalue()) if preview == "jpeg" else (2, 1, picture.tobytes())
        below[1] = directory(1, picture.size, *coded)
    data.extend(struct.pack("<II", *below))
    more = [(274, 1, 6), (330, 2, len(data) - 8), (50706, 1, 0x0401)]
    struct.pack_into("<I", data, 4, directory(1, (160, 120), 2, 1, bytes(160 * 120 * 3), more))
    path.write_bytes(data)
    return path


@pytest.mark.parametrize("preview", ["jpeg", "plain"])
def test_a_raw_photo_is_shown_by_its_large_preview_or_refused(tmp_path, preview):
    picture = picture_at(media := opened(dng(tmp_path / "a.dng", preview)))
    assert (picture.size, clips.read_card(picture), media.source.is_preview) == ((800, 1200), 0.7, True)
    with pytest.raises(UserError, match="raw file with no large preview"):
        opened(dng(tmp_path / "b.dng", None))
