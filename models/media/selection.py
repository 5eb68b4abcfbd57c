"""A crop, or one frame of a video. It is settled as a file is opened, so all that follows sees only what was chosen."""

import bisect
import math
from dataclasses import replace

from PIL import Image

from ..errors import UserError
from ..utils.i18n import Text
from ..utils.units import format_time
from .source import Cutout, Media, Source, View

ROUNDING = 0.00051  # times are reported to the millisecond
GRID = 32  # pixels by which a model may round a side down, which is not worth a note


def frame_at(source: Source, time: float) -> int:
    """The frame that is on the screen then."""
    return max(0, bisect.bisect_right(source.times, time + ROUNDING) - 1)


def select(media: Media) -> Media:
    whole, crop, time, name = media.source, media.attachment.crop, media.attachment.time, media.attachment.name
    source, frame = whole, None
    if time is not None and whole.times:
        if not 0 <= time <= whole.duration + ROUNDING:
            raise UserError(
                "'{name}' has no frame at that time, since it is {duration} long.",
                name=name,
                duration=format_time(whole.duration),
            )
        source, frame = Source(whole.width, whole.height, whole.reader), frame_at(whole, time)
    if crop:
        for width, height in [(page.width, page.height) for page in whole.pages] or [(whole.width, whole.height)]:
            if not (0 <= crop.x < crop.x + crop.width <= width and 0 <= crop.y < crop.y + crop.height <= height):
                raise UserError(
                    "The crop {crop} does not lie within '{name}', which is {width}x{height} pixels. "
                    "Give X,Y,W,H from its top left corner.",
                    crop=str(crop),
                    name=name,
                    width=width,
                    height=height,
                )
        pages = tuple(replace(page, width=crop.width, height=crop.height) for page in whole.pages)
        source = replace(source, width=crop.width, height=crop.height, pages=pages)
    return media if source is whole else replace(media, source=replace(source, selection=Cutout(whole, crop, frame)))


def describe(media: Media) -> list[str]:
    origin, name = media.origin, media.attachment.name
    notes: list[str] = []
    if origin.time is not None:
        notes.append(
            Text("The model was shown one frame of '{name}', at {time}.", name=name, time=format_time(origin.time))
        )
    if origin.crop:
        notes.append(
            Text(
                "The model was shown only the part {crop} of '{name}', which is {width}x{height}.",
                crop=str(origin.crop),
                name=name,
                width=origin.width,
                height=origin.height,
            )
        )
    return notes


def describe_shrinking(view: View) -> list[str]:
    source = view.media.source
    if source.kind != "image" or view.pages or max(source.width - view.width, source.height - view.height) < GRID:
        return []
    return [
        Text(
            "'{name}' was shrunk from {size} to {shrunk}. For small details, ask about a part: "
            "drag a box on it in the page, or give --crop.",
            name=view.media.attachment.name,
            size=f"{source.width}x{source.height}",
            shrunk=f"{view.width}x{view.height}",
        )
    ]


class Cutter:
    """Makes pictures of `size` from whole ones. Runs in the decoder process.

    A reader may shrink as it decodes, so it is given `whole_size`, at which the crop still has all that it needs.
    """

    def __init__(self, source: Source, size: tuple[int, int]) -> None:
        self.original, self.size, self.whole_size = source.original, size, size
        self._crop, self._frame = (source.selection.crop, source.selection.frame) if source.selection else (None, None)
        if crop := self._crop:
            scale = min(1, max(size[0] / crop.width, size[1] / crop.height))
            self.whole_size = math.ceil(self.original.width * scale), math.ceil(self.original.height * scale)

    def frames(self, wanted: list[int]) -> list[int]:
        return wanted if self._frame is None else [self._frame]

    def cut(self, whole: Image.Image, resample: Image.Resampling = Image.Resampling.BICUBIC) -> Image.Image:
        """`whole` is upright, and may have been shrunk or have pixels that are not square."""
        if not (crop := self._crop):
            return whole.resize(self.size, resample, reducing_gap=4)
        left, right = (x * whole.width / self.original.width for x in (crop.x, crop.x + crop.width))
        top, bottom = (y * whole.height / self.original.height for y in (crop.y, crop.y + crop.height))
        x, y = math.floor(left), math.floor(top)
        part = whole.crop((x, y, math.ceil(right), math.ceil(bottom)))  # so that nothing around it blends in
        return part.resize(self.size, resample, (left - x, top - y, right - x, bottom - y), reducing_gap=4)
