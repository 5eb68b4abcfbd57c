"""The index: which frames a plain question gets, what a search finds and how soon, and what indexing costs.

It needs the clips that `find` does. The right times are model-labelled, from contact sheets.
"""

import argparse
import contextlib
import statistics
import time
import timeit
from collections.abc import Sequence
from pathlib import Path

import numpy as np

import shardchat
from benchmarks.find import BELT, BOTTLES, CARS, IN_VIEW, PEOPLE
from benchmarks.result import CannotRunError, Result
from models.index.ranking import Ranking, Span, rank
from models.index.vectors import PLACE, Moments
from models.serving.manager import Manager
from models.settings import Settings
from models.tasks.footage import videos_in
from models.tasks.scan.scanner import Scan
from models.tasks.scan.timeline import ScanOptions
from models.tasks.search.results import SearchOptions
from models.tasks.search.searcher import Ranked, Search
from tests.support import camera
from tests.support.watchman import Watchman

QUERIES: dict[str, tuple[str, Sequence[tuple[float, float]]]] = {
    "a green apple": (BELT, IN_VIEW[BELT, "an apple"]),
    "broccoli": (BELT, IN_VIEW[BELT, "broccoli"]),
    "花椰菜": (BELT, IN_VIEW[BELT, "a cauliflower"]),
    "an orange": (BELT, IN_VIEW[BELT, "an orange"]),
    "a red car": (CARS, [(14.7, 18.9)]),
    "白色的汽车": (CARS, IN_VIEW[CARS, "a car"]),
    "empty asphalt": (CARS, [(0, 4.5), (8.4, 14.7), (18.9, 25.3), (27.7, 30.2)]),
    "a hand taking a bottle": (BOTTLES, [(6, 12), (16, 28), (31, 36)]),
    "a person standing at a table": (PEOPLE, IN_VIEW[PEOPLE, "a person"]),
    "bottles of water": (BOTTLES, IN_VIEW[BOTTLES, "a bottle"]),
}
WIDTH, IN_A_FILE = 768, 250


def run(options: argparse.Namespace, folder: Path) -> list[Result]:
    if not options.clips:
        raise CannotRunError("it needs --clips FOLDER")
    tenth, million = (_time_ranking(count, options.repeats) for count in (100_000, 1_000_000))
    return [
        *_events_shown(folder),
        *_with_real_models(options),
        Result("Ranking a million moments, against 100,000 (s)", tenth, million, most=11),
        Result("Ranking a million moments, against one second", 1, million, most=1.2),
    ]


def _events_shown(folder: Path) -> list[Result]:
    events = [camera.Event(start) for start in (203.3, 611.7, 1004.1)]
    night = camera.film(folder / "night.mp4", 1200, events)
    with Watchman() as server, shardchat.connect(server.url, max_frames=8, data_dir=folder) as model:
        replies = [model.ask("What happens?", night, sampling="even"), model.ask("What happens?", night)]
    even, auto = (sum(any(map(one.holds, reply.media[0].timestamps)) for one in events) for reply in replies)
    return [
        Result("Events of 3 in 20 minutes that 8 even frames show", len(events), even),
        Result("Events of 3 in 20 minutes that a plain question with 8 frames shows", len(events), auto, least=1),
    ]


def _with_real_models(options: argparse.Namespace) -> list[Result]:
    """The times are of the cars' clip. The first search, of another clip, loads the index model."""
    settings, right = Settings(model=options.model, gpus=options.gpus), 0
    with contextlib.closing(Manager(settings)) as manager:

        def ranked(text: str, *clips: str) -> tuple[Search, float]:
            started, videos = time.perf_counter(), videos_in([options.clips / clip for clip in clips])
            search = Search(manager, videos, SearchOptions.parse({"text": text}), None, settings.generation)
            with contextlib.closing(search.events()) as events:
                next(event for event in events if isinstance(event, Ranked))
                return search, time.perf_counter() - started

        def scan(clip: str, **asked: object) -> None:
            list(Scan(manager, videos_in([options.clips / clip]), ScanOptions.parse(asked), settings.generation))

        manager.apply(settings).result()
        scan(BELT, find="a dog", end=1)
        indexing = ranked("a car", CARS)[1]
        again = ranked("a truck", CARS)[1]
        started = time.perf_counter()
        scan(CARS, find="a car")
        scanning = time.perf_counter() - started
        for text, (clip, spans) in QUERIES.items():
            best = ranked(text, BELT, BOTTLES, CARS, PEOPLE)[0].findings.results[0]
            right += best.recording.file == clip and any(start <= best.time <= end for start, end in spans)
    return [
        Result("Queries whose first result is right", len(QUERIES), right, least=0.9),
        Result("A second search until it is ranked, against scan --find (s)", scanning, again, most=1 / 50),
        Result("Indexing, against scan --find (s)", scanning, indexing, most=1 / 5),
    ]


def _time_ranking(count: int, repeats: int) -> float:
    random, places = np.random.default_rng(0), np.array([(n, n, n, n + 1) for n in range(IN_A_FILE)], PLACE)
    scales = np.full(IN_A_FILE, 1e-3, np.float32)
    spans = [
        Span(Moments(places, random.integers(-127, 128, (IN_A_FILE, WIDTH), np.int8), scales), 0, IN_A_FILE)
        for _ in range(count // IN_A_FILE)
    ]
    query = random.normal(size=WIDTH).astype(np.float32)
    return statistics.median(timeit.repeat(lambda: rank(Ranking(spans), query, 20), number=1, repeat=repeats))
