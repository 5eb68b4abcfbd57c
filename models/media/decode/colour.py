"""Any picture as plain sRGB, which models are trained on. Curves and primaries are numbered as in ITU-T H.273."""

import contextlib
import functools
import io
import itertools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms

Pixels = NDArray[np.floating]  # [..., 3]
Primaries = tuple[float, ...]  # x and y of red, green, blue and white

D65 = (0.3127, 0.3290)
SRGB: Primaries = (0.64, 0.33, 0.30, 0.60, 0.15, 0.06, *D65)
ADOBE_RGB: Primaries = (0.64, 0.33, 0.21, 0.71, 0.15, 0.06, *D65)
# Those of standard-definition video are left out: they are within a few levels of sRGB's.
PRIMARIES: dict[int, Primaries] = {
    4: (0.67, 0.33, 0.21, 0.71, 0.14, 0.08, 0.310, 0.316),  # NTSC of 1953
    8: (0.681, 0.319, 0.243, 0.692, 0.145, 0.049, 0.310, 0.316),  # film
    9: (0.708, 0.292, 0.170, 0.797, 0.131, 0.046, *D65),  # BT.2020
    11: (0.680, 0.320, 0.265, 0.690, 0.150, 0.060, 0.314, 0.351),  # DCI-P3
    12: (0.680, 0.320, 0.265, 0.690, 0.150, 0.060, *D65),  # Display P3
}
PQ_WHITE = 203 / 10_000  # paper white, as a share of the curve's top (ITU-R BT.2408)
HLG_WHITE = 0.265  # the same, in scene light: 75% of the signal
HLG_GAMMA = 1.1  # the display adds this: 1.2 at 1,000 nits, and less on a dimmer one
KNEE = 0.8  # of paper white; what is brighter is compressed into the rest of the range
STRIP_ROWS = 256  # converted at a time, so that a large picture's floats stay small


def _from_srgb(signal: Pixels) -> Pixels:
    return np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)


def _from_pq(signal: Pixels) -> Pixels:
    root = signal ** (1 / 78.84375)
    return (np.maximum(root - 0.8359375, 0) / (18.8515625 - 18.6875 * root)) ** (1 / 0.1593017578125) / PQ_WHITE


def _from_hlg(signal: Pixels) -> Pixels:
    bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
    return (np.where(signal <= 0.5, signal**2 / 3, bright) / HLG_WHITE) ** HLG_GAMMA


def power(gamma: float) -> Callable[[Pixels], Pixels]:
    return lambda signal: signal**gamma


# From a signal to light, with white at 1. Players show every other curve as they show sRGB's.
CURVES: dict[int, Callable[[Pixels], Pixels]] = {
    8: power(1),
    9: lambda signal: 10 ** (2 * (signal - 1)),
    10: lambda signal: 10 ** (2.5 * (signal - 1)),
    16: _from_pq,
    17: power(2.6),
    18: _from_hlg,
}


@dataclass(frozen=True)
class Space:
    curve: Callable[[Pixels], Pixels] = _from_srgb
    primaries: Primaries = SRGB

    @classmethod
    def coded(cls, primaries: int, curve: int) -> "Space":
        return cls(CURVES.get(curve, _from_srgb), PRIMARIES.get(primaries, SRGB))

    @property
    def is_srgb(self) -> bool:
        return self == Space()

    def to_srgb(self, samples: NDArray[np.uint8] | NDArray[np.uint16]) -> Image.Image:
        top = np.iinfo(samples.dtype).max
        light = self.curve(np.linspace(0, 1, top + 1, dtype=np.float32))
        matrix = (np.linalg.inv(_to_xyz(SRGB)) @ _to_xyz(self.primaries)).T
        matrix = (matrix / matrix.sum(axis=0)).astype(np.float32)  # white stays white, whatever the white point
        result = np.empty(samples.shape, np.uint8)
        for start in range(0, len(samples), STRIP_ROWS):
            rgb = np.maximum(light[samples[start : start + STRIP_ROWS]] @ matrix, 0)
            rgb = _compress_highlights(rgb) if light[-1] > 1.01 else np.minimum(rgb, 1)
            signal = np.where(rgb <= 0.0031308, 12.92 * rgb, 1.055 * rgb ** (1 / 2.4) - 0.055)
            result[start : start + STRIP_ROWS] = (255 * signal).round()
        return Image.fromarray(result)


def _to_xyz(primaries: Primaries) -> NDArray[np.float64]:
    x, y = np.array(primaries).reshape(4, 2).T
    columns = np.stack([x, y, 1 - x - y]) / y
    return columns[:, :3] * np.linalg.solve(columns[:, :3], columns[:, 3])


def _compress_highlights(rgb: Pixels) -> Pixels:
    """All three channels are scaled alike, which keeps the hue."""
    peak = np.maximum(rgb.max(axis=-1, keepdims=True), KNEE)
    over = (peak - KNEE) / (1 - KNEE)
    return rgb * ((KNEE + (1 - KNEE) * over / (1 + over)) / peak)


def to_rgb(picture: Image.Image, space: Space | None = None) -> Image.Image:
    """Converts by the picture's ICC profile, unless its `space` is known. What is transparent is shown on white."""
    profile = picture.info.get("icc_profile")
    if picture.mode.startswith("I") or picture.mode == "F":  # a plain conversion would clip these at 255
        values = np.nan_to_num(np.asarray(picture, dtype=np.float32))
        top = values.max()
        full = 1 if top <= 1 and picture.mode == "F" else 255 if top <= 255 and ";" not in picture.mode else 65535
        picture = Image.fromarray((values * (255 / max(full, top))).clip(0, 255).round().astype(np.uint8))
    alpha = picture.convert("RGBA").getchannel("A") if picture.has_transparency_data else None
    if space and not space.is_srgb:
        rgb = space.to_srgb(np.asarray(picture.convert("RGB")))
    else:
        rgb = _by_profile(picture, profile)
    return Image.composite(rgb, Image.new("RGB", rgb.size, "white"), alpha) if alpha else rgb


def _by_profile(picture: Image.Image, profile: bytes | None) -> Image.Image:
    """A profile that is damaged, or is for another mode, is passed over."""
    mode = picture.mode if picture.mode in ("CMYK", "LAB") else "L" if picture.mode in ("L", "LA") else "RGB"
    with contextlib.suppress(ImageCms.PyCMSError, OSError, TypeError):
        if profile and (transform := _transform(profile, mode)):
            return _untagged(transform.apply(picture.convert(mode)))
    return _untagged(picture.convert("RGB"))


@functools.lru_cache(maxsize=4)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Gives None for one of the many profiles of sRGB itself, which would only cost time and add rounding."""
    transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    if mode != "RGB":
        return transform
    colours = np.array([list(itertools.product(range(0, 256, 51), repeat=3))], np.uint8)
    change = np.asarray(transform.apply(Image.fromarray(colours))).astype(int) - colours
    return transform if np.abs(change).mean() > 1 else None


def _untagged(picture: Image.Image) -> Image.Image:
    """Else a copy that is saved would carry the old profile, orientation or transparent colour."""
    picture.info = {}
    return picture
