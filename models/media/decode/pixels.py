"""Makes upright pictures of the size and the crop that are wanted. Runs in the decoder process."""

import math
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from av.video.reformatter import Interpolation, VideoReformatter
from PIL import Image, ImageOps

from ..source import Source, UnreadableError
from . import groups
from .colour import Space, to_rgb
from .metadata import SIDEWAYS
from .video import side_data, turn_of

SAME_SHAPE = 0.02  # two aspect ratios within this share of each other
SMALL_FRAME = 640 * 480  # up to so many pixels, a full-size copy costs little, and Pillow resizes it as stock does


class Cutter:
    """Makes pictures of `size` from whole ones.

    A reader may shrink as it decodes, so it is given `whole_size`, at which the crop still has all that it needs.
    """

    def __init__(self, source: Source, size: tuple[int, int]) -> None:
        self.original, self.size, self.whole_size = source.original, size, size
        self.crop, self._frame = (source.cutout.crop, source.cutout.frame) if source.cutout else (None, None)
        if crop := self.crop:
            scale = min(1, max(size[0] / crop.width, size[1] / crop.height))
            self.whole_size = math.ceil(self.original.width * scale), math.ceil(self.original.height * scale)

    def frames(self, wanted: list[int]) -> list[int]:
        return wanted if self._frame is None else [self._frame]

    def cut(self, whole: Image.Image, resample: Image.Resampling = Image.Resampling.BICUBIC) -> Image.Image:
        """`whole` is upright, and may have been shrunk or have pixels that are not square."""
        if not (crop := self.crop):
            return whole.resize(self.size, resample, reducing_gap=4)
        left, right = (x * whole.width / self.original.width for x in (crop.x, crop.x + crop.width))
        top, bottom = (y * whole.height / self.original.height for y in (crop.y, crop.y + crop.height))
        x, y = math.floor(left), math.floor(top)
        part = whole.crop((x, y, math.ceil(right), math.ceil(bottom)))  # so that nothing around it blends in
        return part.resize(self.size, resample, (left - x, top - y, right - x, bottom - y), reducing_gap=4)


class Scaler(threading.local):
    """Each thread keeps its own scalers, since setting one up costs more than using it."""

    def __init__(self) -> None:
        self._first = VideoReformatter()
        self._last = VideoReformatter()

    def array(self, frame: Any, size: tuple[int, int], layout: str, how: Interpolation = Interpolation.BILINEAR) -> Any:
        return self._last.reformat(frame, *size, layout, interpolation=how, threads=1).to_ndarray()

    def shrunk(self, frame: Any, size: tuple[int, int], layout: str) -> Any:
        """Eight-bit planes are shrunk first and then converted, which takes half as long as doing both at once."""
        if layout == "rgb24" and frame.format.name in ("yuv420p", "yuvj420p", "yuv422p", "yuvj422p"):
            planes = "yuvj444p" if frame.format.name.startswith("yuvj") else "yuv444p"
            frame = self._first.reformat(
                frame,
                *size,
                planes,
                interpolation=Interpolation.BICUBLIN,
                threads=1,
                src_color_range=frame.color_range,
                dst_color_range=frame.color_range,
            )
        return self.array(frame, size, layout, Interpolation.BICUBIC | Interpolation.FULL_CHR_H_INT)


def read(path: Path, cutter: Cutter, frames: list[int]) -> Iterator[Image.Image]:
    return groups.decode(path, cutter.original, frames, converter(cutter), cutter.size)


def converter(cutter: Cutter) -> groups.Convert[Image.Image]:
    scaler = Scaler()
    return lambda frame, pixel_aspect: cutter.cut(_picture(frame, pixel_aspect, cutter, scaler))


def read_small(path: Path, source: Source, frames: list[int], size: tuple[int, int]) -> Iterator[Any]:
    """Yields upright arrays of Y, Cb and Cr, [3, height, width], averaged straight from what the codec gives."""
    scaler = Scaler()

    def convert(frame: Any, _: float) -> Any:
        turn = turn_of(frame)
        planes = scaler.array(frame, size[::-1] if turn in SIDEWAYS else size, "yuv444p", Interpolation.AREA)
        return planes if turn is None else np.array([Image.fromarray(plane).transpose(turn) for plane in planes])

    return groups.decode(path, source, frames, convert, size)


def _picture(frame: Any, pixel_aspect: float, cutter: Cutter, scaler: Scaler) -> Image.Image:
    """Turns a frame upright and into sRGB. One of another shape than the first gets black bars."""
    source, turn = cutter.original, turn_of(frame)
    shape, size = frame.width * pixel_aspect / frame.height, cutter.whole_size
    if turn in SIDEWAYS:
        shape, size = 1 / shape, size[::-1]
    is_same_shape = abs(shape * source.height / source.width - 1) < SAME_SHAPE
    picture = _in_srgb(frame, size, is_same_shape and not cutter.crop, scaler)
    if turn is not None:
        picture = picture.transpose(turn)
    if is_same_shape:
        return picture
    true_to_shape = picture.resize((max(1, round(picture.height * shape)), picture.height))
    return ImageOps.pad(true_to_shape, (source.width, source.height))


def _in_srgb(frame: Any, size: tuple[int, int], is_final: bool, scaler: Scaler) -> Image.Image:
    """A large frame is shrunk to `size` as its colours are converted, if nothing is to be cut from it or added."""
    space, pixels = Space.coded(frame.color_primaries, frame.color_trc), frame.width * frame.height
    layout = "rgb24" if space.is_srgb else "rgb48le"
    if is_final and pixels > max(SMALL_FRAME, size[0] * size[1]):
        samples = scaler.shrunk(frame, size, layout)
    elif space.is_srgb:
        samples = scaler.array(frame, (frame.width, frame.height), layout)
    else:  # shrunk part of the way, since the conversion costs by the pixel
        scale = min(1, 2 * max(size) / max(frame.width, frame.height))
        width, height = (max(1, round(side * scale)) for side in (frame.width, frame.height))
        samples = scaler.array(frame, (width, height), layout, Interpolation.AREA)
    if not space.is_srgb:
        return space.to_srgb(samples)
    picture = Image.fromarray(samples)
    if (profile := side_data(frame, "ICC_PROFILE")) is None:
        return picture
    picture.info["icc_profile"] = profile
    return to_rgb(picture)


def read_with_decord(path: Path, source: Source, frames: list[int]) -> Iterator[Image.Image]:
    try:
        import decord
    except ImportError:
        raise UnreadableError("decord is not installed here[; use {@video_reader:pyav}]") from None
    try:
        reader = decord.VideoReader(str(path))
        if len(reader) != len(source.times):
            raise UnreadableError("decord miscounts its frames[; use {@video_reader:pyav}]")
        for frame in frames:
            yield Image.fromarray(reader[frame].asnumpy())
    except (decord.DECORDError, RuntimeError):
        raise UnreadableError("decord cannot decode it[; use {@video_reader:pyav}]") from None
