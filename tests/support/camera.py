"""Footage of a fixed camera, with all that is no event, and with events whose times are known."""

import datetime
from dataclasses import dataclass

import av
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from models.media.decode import change, pixels, video


@dataclass(frozen=True)
class Event:
    """A square that covers 1% of the frame for two seconds. Its place and speed are in shares of the frame."""

    start: float
    x: float = 0.5
    y: float = 0.5
    colour: tuple = (200, 40, 40)
    speed: float = 0.0
    seconds: float = 2.0

    def holds(self, time):
        return self.start <= time < self.start + self.seconds


def film(path, seconds, events=(), size=(320, 180), rate=5, noise=5, clock=0.06, dusk=0.5, pulse=5, seed=0, bush=None):
    """The light falls by `dusk` over the clip, and jumps by `pulse` at each keyframe. `clock` is the text's height.

    `bush` is the row and the column of a small patch that flickers all the time.
    """
    random, (width, height) = np.random.default_rng(seed), size
    blotches = Image.fromarray(random.integers(70, 170, (9, 16, 3), dtype=np.uint8)).resize(size, Image.BICUBIC)
    scene = np.asarray(blotches) + random.normal(0, 8, (height, width, 1)).astype(np.float32)
    grain = random.normal(0, noise, (3 * height, width, 1)).astype(np.float32)
    font, side = ImageFont.load_default(max(1, clock * height)), round(np.sqrt(width * height / 100))
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", rate=rate, options={"g": str(4 * rate), "preset": "ultrafast"})
        stream.width, stream.height = size
        for number in range(round(seconds * rate)):
            time, pixels = number / rate, scene.copy()
            if bush:
                leaves = random.integers(20, 200, (3, 3, 1)).repeat(5, 0).repeat(5, 1)
                pixels[bush[0] : bush[0] + 15, bush[1] : bush[1] + 15] = leaves * (0.5, 1, 0.4)
            for event in (event for event in events if event.holds(time)):
                left, top = int((event.x + event.speed * (time - event.start)) * width), int(event.y * height)
                pixels[top : top + side, left : left + side] = event.colour
            pixels *= 1 - dusk * time / seconds
            pixels += grain[(row := random.integers(2 * height)) : row + height] + pulse * (number % (4 * rate) == 0)
            picture = Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
            if clock:
                now = datetime.datetime(2026, 12, 31, 23, 59, 40) + datetime.timedelta(seconds=int(time))
                ImageDraw.Draw(picture).text((6, 4), str(now), "white", font, stroke_width=1, stroke_fill="black")
            container.mux(stream.encode(av.VideoFrame.from_image(picture)))
        container.mux(stream.encode())
    return path


def changes_in(path):
    source = video.probe(path, 1e6)
    frames, size = (
        change.samples(source.times, range(len(source.times))),
        change.small_size(source.width, source.height),
    )
    blocks = change.find(frames, pixels.read_small(path, source, frames, size))
    return [source.times[frame] for _, found in blocks for frame in found]
