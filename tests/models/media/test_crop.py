"""A crop is cut from the upright original's pixels, whatever the file and whoever asks."""

import contextlib
import io
import threading
from fractions import Fraction

import numpy as np
import pytest
from PIL import Image

import shardchat
from models.conversation import Attachment
from models.errors import UserError
from models.media.loader import MediaLoader
from models.media.source import View
from models.selection import Crop, Selection
from models.serving.manager import Manager
from models.settings import Generation, Settings
from models.tasks.footage import Videos
from models.tasks.scan.scanner import Scan
from models.tasks.scan.timeline import ScanOptions
from models.utils.cache import Cache
from tests.support import camera, clips
from tests.support.harness import LOADER
from tests.support.program import refused, run_json
from tests.support.scripted import Script
from tests.support.stand_in import StandIn

NEVER = threading.Event()


def view(path, loader=LOADER, **chosen):
    media = loader.open(0, Attachment(path, path.name, Selection(**chosen)), NEVER).page_by_page()[-1]
    return View(media, "image", media.source.width, media.source.height, 0, (3,) if media.source.times else ())


def seen(path, loader=LOADER, **chosen):
    [picture] = loader.frames(view(path, loader, **chosen), NEVER)
    return np.asarray(picture).astype(int)


def test_a_small_part_of_a_large_sideways_jpeg_keeps_every_pixel(tmp_path):
    upright = Image.new("L", (2400, 1600), 128)
    upright.paste(Image.fromarray((np.indices((20, 40)).sum(0) % 2 * 255).astype(np.uint8)), (2001, 303))
    (exif := Image.Exif())[0x0112] = 6
    upright.transpose(Image.ROTATE_90).save(path := tmp_path / "phone.jpg", quality=100, exif=exif)
    expected = np.asarray(upright.crop((2001, 303, 2041, 323)))
    assert np.abs(seen(path, crop=Crop(2001, 303, 40, 20))[..., 0] - expected).max() < 8


def turned(stream):
    stream.set_display_rotation(-90)


def squeezed(stream):
    stream.codec_context.sample_aspect_ratio = Fraction(2)


def hdr(stream):
    stream.codec_context.color_primaries, stream.codec_context.color_trc = 9, 18


@pytest.mark.parametrize("how", [{"prepare": turned, "turn": Image.ROTATE_90}, {"prepare": squeezed}, {"prepare": hdr}])
def test_a_part_of_a_frame_is_that_part_of_the_whole_frame(tmp_path, how):
    path = clips.clip(tmp_path / "a.mp4", 1, (384, 256), **how)
    whole, part = seen(path), seen(path, crop=Crop(20, 110, 60, 40))
    assert part.std() > 30 and np.abs(part - whole[110:150, 20:80]).mean() < 1
    assert (seen(path, crop=Crop(20, 110, 60, 40), time=0.35) == part).all()


def test_decord_an_animation_and_pages_are_cut_alike(files, tmp_path):
    cards = [clips.card(number, (96, 64)) for number in range(4)]
    for name in ("a.gif", "a.tif"):
        cards[0].save(tmp_path / name, save_all=True, append_images=cards[1:])
        assert (seen(tmp_path / name, crop=Crop(4, 20, 50, 30)) == np.asarray(cards[3])[20:50, 4:54]).all()
    cards[3].save(pdf := tmp_path / "a.pdf")
    assert np.abs(seen(pdf, crop=Crop(100, 300, 500, 99)) - seen(pdf)[300:399, 100:600]).max() == 0
    with contextlib.closing(MediaLoader(Settings(video_reader="decord"))) as loader:
        part = seen(files["clip"], loader, crop=Crop(4, 20, 50, 30))
    assert np.abs(part - seen(files["clip"])[20:50, 4:54]).mean() < 4


def test_parts_and_frames_of_one_file_share_no_features(files):
    choices = [{}, {"crop": Crop(0, 0, 56, 56)}, {"crop": Crop(9, 0, 56, 56)}, {"time": 1}, {"time": 2}]
    assert len({view(files["clip"], **chosen).key for chosen in choices}) == len(choices)
    assert view(files["clip"], time=1).shown.kind == "image"


@pytest.mark.parametrize("crop", [(100, 0, 13, 10), (0, 84, 1, 1), (-1, 0, 5, 5), (5, 5, 0, 5), (50, 50, -9, 9)])
def test_a_crop_outside_the_picture_is_refused_with_its_size(files, crop):
    with pytest.raises(UserError, match=r"'photo.png', which is 112x84"):
        view(files["photo"], crop=Crop(*crop))


def test_ask_crops_and_gives_boxes_in_the_originals_pixels(files):
    with StandIn(models=["Qwen3-VL"]) as server:
        server.deltas = [{"content": '{"bbox_2d": [0, 500, 500, 1000], "label": "it"}'}]
        ask = ["ask", "Where?", "--backend", server.url, "--backend-key", "secret", "--attach", files["huge"][0]]
        reply = run_json(*ask, "--crop", "600,100,200,80", here=True)
        assert "is not a crop" in refused(*ask, "--crop", "1,2,3", here=True)
    assert (reply["media"][0]["width"], reply["boxes"][0]["box"]) == (200, [600, 140, 700, 180])
    assert "only the part 600,100,200,80" in str(reply["notes"]) and "shrunk" not in str(reply["notes"])


@pytest.mark.slow
def test_another_shardchat_is_sent_the_part_and_a_whole_picture_is_said_to_be_shrunk(serve, files):
    with shardchat.connect(serve().url) as model:
        part = model.ask('{"point_2d": [500, 500]}', files["huge"][0], crop=(600, 100, 200, 80))
        assert "'huge4.png' was shrunk from 1200x1200" in model.ask("Read it", files["huge"][0]).notes[-1]
    assert (part.media[0].height, part.boxes[0].point) == (80, [700, 140])


def test_a_scan_watches_only_the_part_and_keeps_each_parts_answers_apart(tmp_path):
    events = [camera.Event(3, x=0.1), camera.Event(13, x=0.8)]
    path = camera.film(tmp_path / "door.mp4", 20, events, size=(160, 90), clock=0)
    with contextlib.closing(Manager(Settings(), script := Script(), Cache(tmp_path / "cache"))) as manager:
        manager.apply(manager.settings).result()
        for event, crop in zip(events, [Crop(0, 20, 60, 60), Crop(100, 20, 60, 60)], strict=True):
            scan = Scan(manager, Videos([Attachment(path, path.name)]), ScanOptions(crop=crop), Generation())
            before, thumbnails = len(script.requests), [one.thumbnail for one in scan if hasattr(one, "thumbnail")]
            [busy] = [window for window in scan.timeline.windows if not window.still]
            assert busy.start <= event.start < busy.end < event.start + 8 and busy.start > event.start - 4
            assert {Image.open(io.BytesIO(one)).size for one in thumbnails} == {(60, 60)}
            assert len(script.requests) - before >= len(scan.timeline.windows)
            assert f"only the part {crop}" in str(scan.timeline.notes)
