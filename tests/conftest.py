import contextlib
import gc
import io
import os
import tempfile
import time
from unittest import mock

USER_DATA = tempfile.TemporaryDirectory(prefix="user-data-")  # so that no test uses the real default data folder
os.environ["XDG_DATA_HOME"] = USER_DATA.name
os.environ.setdefault("OMP_NUM_THREADS", "1")  # tests run side by side
os.environ.setdefault("GRADIO_ANALYTICS_ENABLED", "False")
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
for name in [name for name in os.environ if name.startswith("SHARDCHAT_") or name == "CUDA_VISIBLE_DEVICES"]:
    del os.environ[name]

import pytest

pytest.register_assert_rewrite("tests.support")

from hypothesis import settings
from playwright.sync_api import sync_playwright

from tests import simulator
from tests.simulator import Rig
from tests.support import browser, checkpoints, clips, index_model
from tests.support.program import EXACT, Server, run
from tests.support.scripted import InProcess, Script

pytest_plugins = [f"tests.support.{name}" for name in ("batches", "hub", "packing", "scripted", "tools")]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share a server, or a file's browser or model, go to the same worker."""
    for item in items:
        if "served" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group("served"))
        elif {"chromium", "model", "tool_model"} & set(item.fixturenames):
            item.add_marker(pytest.mark.xdist_group(item.path.stem))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """With `--no-skips`, a quick test may be skipped only for want of a card."""
    report = yield
    is_excused = any(map(item.get_closest_marker, ("slow", "gpu")))
    if report.skipped and item.config.getoption("--no-skips") and not is_excused:
        report.outcome = "failed"
        report.longrepr = f"With --no-skips, this test must run. {report.longrepr[2]}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    if report.skipped and collector.config.getoption("--no-skips"):
        report.outcome = "failed"
        report.longrepr = f"With --no-skips, these tests must run. {report.longrepr[2]}"
    return report


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail a quick test that lacks a program or a package")


def pytest_collection_finish():
    gc.freeze()  # new simulated cards begin with a collection, which would else go through every imported module


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Gives the folder of a small checkpoint, built the first time that it is asked for."""
    root = tmp_path_factory.mktemp("checkpoints")
    builders = checkpoints.BUILDERS | {"siglip": index_model.siglip}

    def build(name):
        return root / name if (root / name).exists() else builders[name](root / name)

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
        "long": clips.clip(root / "8点20-8点24.mp4", times=[n / 2 for n in range(480)], size=(336, 196)),
    }


@pytest.fixture
def rig(tmp_path, monkeypatch):
    """Makes simulated cards: `rig("4x24GiB").env` for a child process, or `.attach()` for this one.

    The interpreter takes seconds over the kernels' longest trials, so in this process those are short unless asked for.
    """
    made = []

    def make(cards, long_trials=False, **options):
        if options.get("triton") and not long_trials:
            for name in ("LONG_ROW", "LONG_DRAFT_ROW"):
                monkeypatch.setattr(f"models.engine.kernels.trials.{name}", 140)
        made.append(Rig(tmp_path / f"rig{len(made)}", cards, **options))
        return made[-1]

    yield make
    early_unmaps = sum(cards.early_unmaps() for cards in made)
    simulator.detach()
    assert early_unmaps == 0


@pytest.fixture
def script():
    """What the scripted backends of one test do, and what they were asked."""
    return Script()


@pytest.fixture
def serve(script, tmp_path, monkeypatch):
    """Starts the page and the API in this process, on a scripted backend with three cards. Flags are keywords."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2")
    script.planned = True
    with contextlib.ExitStack() as servers:
        yield lambda **flags: servers.enter_context(InProcess(tmp_path / "data", script, **flags))


@pytest.fixture(scope="session")
def served(checkpoint, tmp_path_factory):
    """One `python app.py` on four of eight simulated cards, for all the tests that need the real thing."""
    folder = tmp_path_factory.mktemp("served")
    cards = Rig(folder / "rig", "8x24GiB")
    flags = ["--model", checkpoint("qwen2-4"), *EXACT, "--gpus", "4,5,6,7", "--max-new-tokens", 16]
    with Server(folder, *flags, "--max-queue", 2, "--max-batch", 2, "--hang-timeout", 6, env=cards.env) as server:
        server.cards, server.folder = cards, checkpoint("qwen2-4")
        yield server
    assert cards.early_unmaps() == 0


@pytest.fixture(scope="module")
def chromium():
    """One for each file, since Playwright keeps an event loop running in this thread while it is open."""
    with sync_playwright() as playwright, contextlib.closing(browser.launch(playwright)) as chromium:
        yield chromium


@pytest.fixture
def person(chromium):
    """Opens the page in a browser profile of its own."""
    people = []
    yield (
        lambda url, **options: (
            people.append(browser.Person(browser.new_profile(chromium, **options), url)) or people[-1]
        )
    )
    for one in people:
        one.context.close()
    for one in people:
        one.check()


@pytest.fixture
def admin(tmp_path):
    """Runs a command such as `users add` on the data folder of `serve`."""

    def admin(*words, password="", how=run):
        with mock.patch("sys.stdin", io.TextIOWrapper(io.BytesIO(f"{password}\r\n".encode()))):
            result = how(*words, "--data-dir", tmp_path / "data", here=True)
        assert how is not run or result.returncode == 0, result.stderr
        return result

    return admin


@pytest.fixture
def time_zone():
    """Gives the function that sets this process's time zone, until the test ends."""
    with pytest.MonkeyPatch.context() as patch:

        def set_to(zone):
            patch.setenv("TZ", zone)
            time.tzset()

        yield set_to
    time.tzset()
