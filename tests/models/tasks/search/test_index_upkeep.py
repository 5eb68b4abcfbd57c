"""A video's embeddings go when its content is in no file any more, and only then."""

import contextlib
import os
import shutil
import threading
from types import SimpleNamespace

import numpy as np
import pytest

from models.conversation import Attachment
from models.index.index import Index
from models.index.vectors import Moments
from models.media.loader import MediaLoader
from models.selection import Crop, Selection
from models.settings import Settings
from models.utils.cache import Cache
from tests.support import clips


@pytest.fixture(scope="module")
def loader():
    with contextlib.closing(MediaLoader(Settings())) as loader:
        yield loader


@pytest.fixture
def video(tmp_path):
    (day := tmp_path / "disk/gate/25").mkdir(parents=True)
    return clips.clip(day / "a.mp4", 3)


@pytest.fixture
def search(loader, tmp_path):
    """Indexes some videos as a search does, and gives the number of the index's entries that hold embeddings."""
    cache = Cache(tmp_path / "cache")

    def search(*paths, model="one", **chosen):
        def embed(items, *_):
            return SimpleNamespace(vectors=np.ones((len(items), 4)), fingerprint=model, scale=1)

        index = Index(SimpleNamespace(embed=embed), loader, cache.of("ann"), threading.Event(), lambda _: None, model)
        videos = [loader.open(0, Attachment(path, path.name, Selection(**chosen)), index.cancelled) for path in paths]
        for media in videos:
            index.of_video(media)
        index.record(videos)
        index.drop_gone({})
        with cache.index._using(create=True) as disk:
            return sum(Moments.from_bytes(disk[key]) is not None for key in disk)

    return search


@pytest.mark.parametrize(
    "remove",
    [
        os.unlink,
        lambda video: shutil.rmtree(video.parent),
        lambda video: shutil.rmtree(video.parent.parent),
        lambda video: clips.clip(video, 2),
    ],
    ids=["the file", "its day", "its camera", "overwritten"],
)
def test_every_range_crop_and_models_embeddings_go_with_their_video(search, video, remove):
    search(video, start=1, end=2)
    search(video, crop=Crop(0, 0, 32, 32))
    assert search(video, model="another") == 3
    remove(video)
    assert search() == 0


def test_a_video_that_is_overwritten_and_searched_has_only_its_new_embeddings(search, video):
    search(video)
    assert search(clips.clip(video, 2)) == 1


def test_embeddings_follow_a_video_that_is_touched_or_renamed(search, video):
    search(video, start=1, end=2)
    os.utime(video)
    assert search() == 1
    moved = video.rename(video.parent.with_name("b.mp4"))
    assert search(moved, start=1, end=2) == 1
    moved.unlink()
    assert search() == 0


def test_embeddings_stay_while_their_disk_is_away(search, video, tmp_path):
    search(video)
    (disk := tmp_path / "disk").rename(tmp_path / "away")
    disk.mkdir()
    assert search() == 1


def test_embeddings_stay_when_a_mount_point_goes_with_its_disk(search, video, tmp_path, monkeypatch):
    disk = tmp_path / "disk"
    monkeypatch.setattr(os.path, "ismount", lambda path: path == "/" or (path == str(disk) and disk.exists()))
    search(video)
    shutil.rmtree(disk)
    assert search() == 1
