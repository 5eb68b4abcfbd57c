import gc
import itertools
import os

os.environ.setdefault("OMP_NUM_THREADS", "1")  # tests run side by side
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
for name in [name for name in os.environ if name.startswith("SHARDCHAT_") or name == "CUDA_VISIBLE_DEVICES"]:
    del os.environ[name]

import pytest
from hypothesis import settings
from playwright.sync_api import sync_playwright

from tests import browser, checkpoints, clips
from tests.simulator import Rig

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # new simulated cards begin with a collection, which would else go through every imported module


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Gives the folder of a small checkpoint, built the first time that it is asked for."""
    root = tmp_path_factory.mktemp("checkpoints")

    def build(name):
        return root / name if (root / name).exists() else checkpoints.BUILDERS[name](root / name)

    return build


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    root = tmp_path_factory.mktemp("files")
    return {
        "photo": clips.photo(root / "photo.png", seed=1),
        "other": clips.photo(root / "other.png", seed=2),
        "wide": clips.photo(root / "wide.png", seed=3, size=(252, 140)),
        "huge": [clips.photo(root / f"huge{seed}.png", seed, size=(1200, 1200)) for seed in (4, 5, 6)],
        "clip": clips.clip(root / "clip.mp4", seconds=6, size=(112, 84)),
        "long": clips.clip(root / "8点20-8点24.mp4", seconds=240, size=(336, 196)),
    }


@pytest.fixture
def rig(tmp_path):
    """Makes simulated cards: `rig("4x24GiB").env` for a child process, or `.attach()` for this one."""
    numbers = itertools.count()
    return lambda cards, **options: Rig(tmp_path / f"rig{next(numbers)}", cards, **options)


@pytest.fixture
def person():
    """Opens the page in a browser profile of its own. At the end, no page may have failed or reached outside."""
    with sync_playwright() as playwright:
        chromium, people = browser.launch(playwright), []
        yield lambda url, **options: people.append(browser.Person(chromium, url, **options)) or people[-1]
        chromium.close()
    for one in people:
        assert not one.errors
        assert not [url for url in one.requests if not url.startswith(("http://127.0.0.1:", "data:", "blob:"))]
