"""Pictures and clips made at test time. A clip's frames show their own time, so a test can read it back."""

import struct
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import av
import numpy as np
from PIL import Image

RATE = 16_000
SRT = "1\n00:00:00,500 --> 00:00:01,500\nHello there.\n\n2\n00:00:02,000 --> 00:00:02,900\nMind the step.\n"

BITS = 12


def photo(path, seed=0, size=(112, 84)):
    blotches = np.random.default_rng(seed).integers(0, 256, (5, 6, 3), dtype=np.uint8)
    Image.fromarray(blotches).resize(size, Image.Resampling.BICUBIC).save(path)
    return path


def card(tenths, size):
    """Red at the top left, blue at the top right, and a time in tenths of a second as stripes below."""
    cells = np.zeros((2, BITS, 3), np.uint8)
    cells[0, : BITS // 2, 0] = cells[0, BITS // 2 :, 2] = 255
    cells[1] = [[255 * (tenths >> bit & 1)] * 3 for bit in range(BITS)]
    return Image.fromarray(cells).resize(size, Image.Resampling.NEAREST)


def read_card(picture):
    """The seconds that a card shows. Fails unless it is upright."""
    cells = np.asarray(picture.resize((BITS, 2), Image.Resampling.BOX)).astype(int)
    assert cells[0, 1, 0] > 180 > 80 > cells[0, 1, 2] and cells[0, -2, 2] > 180, "not upright"
    return sum(int(cells[1, bit].mean() > 128) << bit for bit in range(BITS)) / 10


def clip(*arguments, **how):
    """Encoded in a thread of its own. Run as root, SVT-AV1 gives its caller real-time priority for good; every
    process started from there would inherit that, and one that spins would starve the whole machine."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_encode, *arguments, **how).result()


def _encode(path, seconds=3, size=(96, 64), *, codec="libx264", times=None, start=0, turn=None, prepare=None, **how):
    """Ten frames a second, or else at `times`. `how` holds the format, and the container's and the codec's options."""
    with av.open(str(path), "w", format=how.get("format"), options=how.get("container", {})) as container:
        options = {"g": "12"} | ({"preset": "veryfast"} if codec == "libx264" else {}) | how.get("options", {})
        stream = container.add_stream(codec, rate=10, options=options)
        stream.width, stream.height = size[::-1] if turn in (Image.ROTATE_90, Image.ROTATE_270) else size
        stream.pix_fmt = how.get("pixels", "yuv420p")
        if prepare:
            prepare(stream)
        for tenths in [round(time * 10) for time in times] if times else range(round(seconds * 10)):
            picture = card(tenths, size)
            frame = av.VideoFrame.from_image(picture if turn is None else picture.transpose(turn))
            frame.pts, frame.time_base = tenths + start * 10, Fraction(1, 10)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def long_tiff(path, pages):
    """Of one grey pixel each. Pillow takes seconds to write so many."""
    tags = {256: 1, 257: 1, 258: 8, 262: 1, 273: 8, 278: 1, 279: 1}
    entries = struct.pack("<H", len(tags)) + b"".join(struct.pack("<HHII", tag, 4, 1, v) for tag, v in tags.items())
    following = [10 + page * (len(entries) + 4) for page in range(1, pages)] + [0]
    path.write_bytes(b"II*\0\x0a\0\0\0\x80\0" + b"".join(entries + struct.pack("<I", at) for at in following))
    return path


def hiss(seconds):
    return np.random.default_rng(0).normal(0, 1500, round(seconds * RATE)).astype(np.int16)


def with_sound(path, samples, codec="aac", start=0, delay=0):
    """Two frames a second. The file's clock begins at `start`, and the sound `delay` later."""
    with av.open(str(path), "w") as container:
        picture, track = container.add_stream("mpeg2video", rate=2), container.add_stream(codec, RATE, layout="mono")
        picture.width, picture.height = 96, 64
        for half in range(2 * (len(samples) // RATE + delay)):
            frame = av.VideoFrame.from_image(card(half * 5, (96, 64)))
            frame.pts, frame.time_base = half + 2 * start, Fraction(1, 2)
            container.mux(picture.encode(frame))
            if (first := (half - 2 * delay) * RATE // 2) >= 0:
                block = av.AudioFrame.from_ndarray(samples[None, first : first + RATE // 2], "s16", "mono")
                block.rate, block.pts, block.time_base = RATE, (half + 2 * start) * RATE // 2, Fraction(1, RATE)
                container.mux(track.encode(block))
        container.mux([*picture.encode(), *track.encode()])
    return path
