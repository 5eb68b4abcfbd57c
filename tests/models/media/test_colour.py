"""The model gets sRGB, from any curve, primaries or profile, and damaged metadata never costs the pixels."""

import io
import os
import struct
import zlib

import av
import numpy as np
import pytest
from PIL import Image, ImageCms, PngImagePlugin

from tests.support.clips import card, read_card
from tests.support.harness import look

RED = (200, 40, 40)
HLG_SLACK = 16  # it leaves the last step to the display
# From linear sRGB, as ITU-R BT.2087 and SMPTE RP 177 give them.
TO_BT2020 = [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]]
TO_P3 = [[0.8225, 0.1775, 0], [0.0332, 0.9668, 0], [0.0171, 0.0724, 0.9105]]
TO_ADOBE = [[0.7152, 0.2848, 0], [0, 1, 0], [0, 0.0412, 0.9588]]
PRIMARIES = {1: np.eye(3), 9: TO_BT2020, 12: TO_P3}


def light(colour):
    return ((np.array(colour) / 255 + 0.055) / 1.055) ** 2.4


def hlg(light):
    scene = 0.265 * light
    return np.where(
        scene <= 1 / 12, np.sqrt(3 * scene), 0.17883277 * np.log(np.abs(12 * scene - 0.28466892)) + 0.55991073
    )


def pq(light):
    power = (light * 203 / 10_000) ** (2610 / 16384)
    return ((3424 / 4096 + 2413 / 128 * power) / (1 + 2392 / 128 * power)) ** (2523 / 32)


CURVES = {8: lambda light: light, 13: lambda light: 1.055 * light ** (1 / 2.4) - 0.055, 16: pq, 18: hlg}


def signal(primaries, curve, brightness=1, colour=RED):
    return CURVES[curve](brightness * (PRIMARIES[primaries] @ light(colour)))


def solid(values):
    return Image.new("RGB", (16, 16), tuple(round(255 * value) for value in values))


def seen(path):
    return look(path)[1][0].getpixel((8, 8))


def ten_bit_clip(path, primaries, curve, rgb, codec="libx264"):
    """With BT.2020's matrix, in limited range."""
    luma = rgb @ [0.2627, 0.6780, 0.0593]
    planes = (64 + 876 * luma, 512 + 896 * (rgb[2] - luma) / 1.8814, 512 + 896 * (rgb[0] - luma) / 1.4746)
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate=10, width=64, height=64, pix_fmt="yuv420p10le")
        frame = av.VideoFrame(64, 64, "yuv420p10le")
        for plane, value in zip(frame.planes, planes, strict=True):
            plane.update(np.full(plane.buffer_size // 2, round(value), np.uint16))
        for tagged in (stream.codec_context, frame):
            tagged.color_primaries, tagged.color_trc, tagged.colorspace, tagged.color_range = primaries, curve, 9, 1
        container.mux([*stream.encode(frame), *stream.encode()])
    return path


@pytest.mark.parametrize(("primaries", "curve"), [(9, 18), (9, 16), (9, 13), (12, 13), (1, 8), (1, 13)])
@pytest.mark.parametrize(("name", "codec"), [("a.mp4", "libx264"), ("a.mkv", "libx265")])
def test_a_clip_in_any_curve_and_primaries(tmp_path, primaries, curve, name, codec):
    path = ten_bit_clip(tmp_path / name, primaries, curve, signal(primaries, curve), codec)
    assert seen(path) == pytest.approx(RED, abs=HLG_SLACK if curve == 18 else 6)


def test_highlights_keep_their_hue_and_paper_white_stays_bright(tmp_path):
    red, green, blue = seen(ten_bit_clip(tmp_path / "bright.mp4", 9, 16, signal(9, 16, brightness=8)))
    assert red > 245 and max(green, blue) < 70
    assert min(seen(ten_bit_clip(tmp_path / "white.mp4", 9, 18, signal(9, 18, colour=(255, 255, 255))))) > 235


def swapped_profile():
    """sRGB's, with red and blue exchanged."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    return profile.replace(b"rXYZ", b"----").replace(b"bXYZ", b"rXYZ").replace(b"----", b"bXYZ")


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "AVIF", "HEIF", "TIFF"])
def test_an_icc_profile_is_applied_and_a_damaged_one_is_passed_over(tmp_path, kind):
    for name, stored, profile in (("a", RED[::-1], swapped_profile()), ("b", RED, b"junk" * 50)):
        Image.new("RGB", (16, 16), stored).save(tmp_path / name, kind, icc_profile=profile, quality=100)
        assert seen(tmp_path / name) == pytest.approx(RED, abs=4)


def test_a_profile_of_srgb_itself_changes_no_pixel(tmp_path, files):
    photo, profile = Image.open(files["photo"]), ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    photo.save(tmp_path / "a.png", icc_profile=profile)
    assert look(tmp_path / "a.png")[1][0].tobytes() == photo.tobytes()


def chunks(**given):
    info = PngImagePlugin.PngInfo()
    for name, data in given.items():
        info.add(name.encode(), data)
    return {"pnginfo": info}


def adobe_exif():
    (exif := Image.Exif()).get_ifd(0x8769)[0xA005] = {1: "R03"}
    return {"exif": exif, "quality": 100}


P3_CHROMATICITY = struct.pack(">8I", 31270, 32900, 68000, 32000, 26500, 69000, 15000, 6000)
TAGGED = {
    "cicp.png": (signal(9, 16), lambda: chunks(cICP=bytes([9, 16, 0, 1]))),
    "gamma.png": (light(RED), lambda: chunks(gAMA=struct.pack(">I", 100_000))),
    "usual-gamma.png": (signal(1, 13), lambda: chunks(gAMA=struct.pack(">I", 45_455))),
    "chromaticity.png": (signal(12, 13), lambda: chunks(cHRM=P3_CHROMATICITY)),
    "nclx.heic": (
        signal(9, 18),
        lambda: {"quality": 100, "save_nclx_profile": True, "color_primaries": 9, "transfer_characteristics": 18},
    ),
    "camera.jpg": ((TO_ADOBE @ light(RED)) ** (1 / 2.2), adobe_exif),
}


@pytest.mark.parametrize("name", TAGGED)
def test_a_picture_that_names_its_colours_by_a_tag(tmp_path, name):
    values, options = TAGGED[name]
    solid(values).save(tmp_path / name, **options())
    assert seen(tmp_path / name) == pytest.approx(RED, abs=HLG_SLACK if "heic" in name else 6)


def test_an_avif_in_hlg(tmp_path):
    solid(signal(9, 18)).save(data := io.BytesIO(), "AVIF", quality=100)
    (tmp_path / "a").write_bytes(data.getvalue().replace(b"nclx\0\x01\0\x0d", b"nclx\0\x09\0\x12"))
    assert seen(tmp_path / "a") == pytest.approx(RED, abs=HLG_SLACK)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "HEIF"])
@pytest.mark.parametrize("exif", [b"XXXX\0\0\0\x08", b"MM\0*\0\0\0\x08\0\x05\x01\x12", b"II*\0\xff\xff\xff\xff"])
def test_damaged_exif(tmp_path, kind, exif):
    card(42, (192, 64)).save(tmp_path / "a", kind, exif=b"Exif\0\0" + exif, dpi=(72, 72))
    assert read_card(look(tmp_path / "a")[1][0]) == 4.2


def chunk(kind, data, checksum=None):
    return struct.pack(">I4s", len(data), kind) + data + struct.pack(">I", checksum or zlib.crc32(kind + data))


@pytest.mark.parametrize("where", ["before the pixels", "after them"])
@pytest.mark.parametrize(
    "damage",
    [
        lambda: chunk(b"iCCP", b"big\0\0" + zlib.compress(os.urandom(2 << 20))),
        lambda: chunk(b"zTXt", b"huge\0\0" + zlib.compress(bytes(40 << 20))),
        lambda: chunk(b"tEXt", b"key\0value", checksum=1),
        lambda: chunk(b"pHYs", b"\0"),
        lambda: chunk(b"gAMA", bytes(4)),
    ],
)
def test_a_pngs_large_or_damaged_chunk_costs_neither_the_pixels_nor_their_orientation(tmp_path, damage, where):
    (exif := Image.Exif())[0x0112] = 6
    card(42, (192, 64)).transpose(Image.ROTATE_90).save(whole := io.BytesIO(), "PNG", exif=exif)
    data, at = whole.getvalue(), 33 if where == "before the pixels" else -12
    (tmp_path / "a.png").write_bytes(data[:at] + damage() + data[at:])
    assert read_card(look(tmp_path / "a.png")[1][0]) == 4.2


@pytest.mark.parametrize("segment", [b"\xff\xe2ICC_PROFILE\0", b"\xff\xe0JFIF", b"\xff\xeeAdobe", b"\xff\xe2MPF\0junk"])
def test_a_jpegs_damaged_segment(tmp_path, segment):
    card(42, (192, 64)).save(whole := io.BytesIO(), "JPEG")
    damaged = segment[:2] + len(segment).to_bytes(2) + segment[2:]
    (tmp_path / "a.jpg").write_bytes(whole.getvalue()[:2] + damaged + whole.getvalue()[2:])
    assert read_card(look(tmp_path / "a.jpg")[1][0]) == 4.2
