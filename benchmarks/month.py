"""A month of one camera's footage: a repeated scan of a range, and searches, with the default index model.

The month's files are small, and their index is made up, with as many moments as a busy minute has.
"""

import argparse
import contextlib
import datetime
import sqlite3
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import psutil

import shardchat
from benchmarks.length import repeat
from benchmarks.result import Result
from benchmarks.scan import APP
from models.conversation import Attachment
from models.index.catalogue import Catalogue
from models.index.vectors import PLACE, Moments
from models.media.versions import Version
from models.serving.manager import Manager, make_backend
from models.settings import Settings
from models.tasks.opening import Opener
from models.utils.cache import DAY, Cache
from tests.support import camera
from tests.support.program import until
from tests.support.scripted import InProcess
from tests.support.tab import Tab, picked
from tests.support.watchman import Watchman

FILES, MOMENTS = 43_200, 38
FIRST = datetime.datetime(2026, 12, 1)


def run(options: argparse.Namespace, folder: Path) -> list[Result]:
    minute = camera.film(folder / "minute.mp4", 60, size=(32, 32), rate=1, noise=0, clock=0, dusk=0, pulse=0)
    with Watchman() as server:
        few, many = (_time_scan(server, _recorder(folder / str(count), minute, count)) for count in (30, 300))
        return [
            Result("A repeated scan of two seconds, in 300 files against 30 (s)", few, many, most=1.4),
            *_searches(server, _recorder(folder / "month", minute, FILES), folder / "data"),
            _indexing(server, folder),
        ]


def _recorder(folder: Path, video: Path, count: int, first: int = 0) -> Path:
    """Each copy ends in a box of padding with its number, since work is stored by a file's content."""
    for number in range(first, first + count):
        path = folder / f"{FIRST + datetime.timedelta(minutes=number):%Y-%m-%d/%Y%m%d_%H%M%S}.mp4"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(video.read_bytes() + b"\0\0\0\x10free" + number.to_bytes(8))
    return folder


def _command(server: Watchman, data: Path, *words: object) -> Callable[[], object]:
    command = [sys.executable, str(APP), *map(str, words), "--backend", server.url, "--data-dir", str(data)]
    return lambda: subprocess.run(command, check=True, capture_output=True)


def _seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def _time_scan(server: Watchman, videos: Path) -> float:
    scan = _command(server, videos.with_suffix(".data"), "scan", videos, "--from", "@0:10:00", "--to", "@0:10:02")
    scan()
    return min(_seconds(scan) for _ in range(3))


def _make_up_index(videos: Path, data: Path, user: str) -> None:
    cancelled = threading.Event()
    with contextlib.closing(Manager(Settings(), cache=Cache(data / "cache"))) as manager:
        cache = manager.cache.of(user).lasting()
        index = manager.media.index(cache, cancelled, lambda _: None)
        paths = sorted(videos.rglob("*.mp4"))
        Opener(manager.loader, cache, cancelled).outline(0, Attachment(paths[0], paths[0].name))
        catalogue = Catalogue.of(cache)
        record = catalogue.find(str(paths[0]), Version.read(paths[0], cancelled).status)
        assert record
        facts = {name: value for name, value in record.facts.items() if name != "page"}
        width = index.embed(["a"]).shape[1]
        places = np.array([(n, n * 1.5, n * 1.5, n * 1.5 + 1.5) for n in range(MOMENTS)], PLACE)
        random = np.random.default_rng(0)
        with manager.cache.index._using(create=True) as disk:
            disk.reset("sqlite_synchronous", 0)  # which makes filling it several times as quick
        for path in paths:
            version = Version.read(path, cancelled)
            catalogue.add(str(path), version, [key := index._key(version.digest)], **facts)
            cache.put_bytes(Moments.of(places, random.normal(size=(MOMENTS, width)) / 30).to_bytes(), *key)
        disk.reset("sqlite_synchronous", 1)
        catalogue.save()


def _searches(server: Watchman, videos: Path, data: Path) -> list[Result]:
    _make_up_index(videos, data, "")
    search = _command(server, data, "search", "a red car", videos)
    search()
    seconds = _seconds(search)
    today = _bytes_written(search)
    with contextlib.closing(sqlite3.connect(data / "cache/index/cache.db")) as database, database:
        database.execute("UPDATE Cache SET expire_time = expire_time - ? WHERE expire_time", [2 * DAY])
    later = _bytes_written(search)
    with InProcess(data, make_backend, backend=server.url, media_dir=(videos,)) as served, Tab(served) as tab:
        served.state.watched_folders.append(videos)  # so that the same index serves

        def in_the_page(text: str) -> tuple[float, float]:
            """Gives the seconds until the first results are shown, and until the model has confirmed them."""
            started = time.perf_counter()
            begun = tab.post("search", files=picked(videos), text=text).json()["search"]
            until(lambda: tab.post("search", search=begun).json()["results"], 300)
            shown = time.perf_counter()
            until(lambda: not tab.post("search", search=begun).json()["running"], 300)
            return shown - started, time.perf_counter() - started

        in_the_page("a dog")
        again, confirmed = in_the_page("a bicycle")
        _recorder(videos, next(videos.rglob("*.mp4")), 1, first=FILES)
        after_a_file, settled = in_the_page("a van")
    return [
        Result(f"A second search of {FILES:,} files from the command line, against 15 s", 15, seconds, most=1),
        Result("Until it is ranked in a running server, against a second", 1, again, most=1),
        Result("Until its results are confirmed", 1, confirmed),
        Result("Until it is ranked after a file was added", 1, after_a_file, most=1),
        Result("Until those results take in the new file, and are confirmed", 1, settled),
        Result("Bytes that a search writes two days later, against today", today, later, most=1.1),
    ]


def _bytes_written(work: Callable[[], object]) -> int:
    """A process is credited with what its children wrote, once they have ended."""
    before = psutil.Process().io_counters().write_bytes
    work()
    return int(psutil.Process().io_counters().write_bytes - before)


def _indexing(server: Watchman, folder: Path) -> Result:
    events = [camera.Event(0, x=0.05, speed=0.08, seconds=10)]
    piece = camera.film(folder / "busy.mp4", 10, events, (1920, 1080), rate=15, noise=2, dusk=0)
    busy = repeat(piece, folder / "busy minute.mp4", 6, seconds=10)
    with shardchat.connect(server.url, data_dir=folder / "indexing") as model:
        model.search("a car", folder / "minute.mp4", top=1)
        seconds = _seconds(lambda: model.search("a car", busy, top=1))
    return Result("Indexing a busy minute of 1080p, against its length (s)", 60, seconds)
