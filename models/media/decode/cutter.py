"""Cuts a crop, or one frame, out of what a reader decodes."""

import math

from PIL import Image

from ..source import Source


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
