"""A still, noisy camera: what a scan shows the model, what its change pass costs, and how its memory grows."""

import argparse
import contextlib
import json
import random
import statistics
import subprocess
import sys
import threading
import time
from pathlib import Path

import av

from benchmarks.length import host_memory, repeat
from benchmarks.result import Result
from models.conversation import Attachment
from models.media.loader import MediaLoader
from models.settings import Settings
from tests.support import camera
from tests.support.watchman import Watchman

APP = Path(__file__).parents[1] / "app.py"
SECONDS, EVENTS = 1200, 20


def run(options: argparse.Namespace, folder: Path) -> list[Result]:
    chance = random.Random(0)
    events = [
        camera.Event(
            (number + chance.uniform(0.1, 0.9)) * SECONDS / EVENTS,
            chance.uniform(0, 0.75),
            chance.uniform(0.15, 0.85),
            chance.choice([(200, 40, 40), (30, 30, 30), (210, 210, 210)]),
            chance.choice([0, 0.08]),
        )
        for number in range(EVENTS)
    ]
    night = camera.film(folder / "night.mp4", SECONDS, events)
    times, memory = _scan(night, folder)
    _, short_memory = _scan(camera.film(folder / "short.mp4", SECONDS / 10, events), folder)
    _, long_memory = _scan(repeat(night, folder / "long.mp4", 10, seconds=SECONDS), folder)
    evenly = [30 / 8 * number for number in range(SECONDS * 8 // 30)]
    seen, seen_evenly = (sum(any(map(event.holds, shown)) for event in events) for shown in (times, evenly))
    piece = camera.film(folder / "piece.mp4", 10, [camera.Event(4)], (1280, 720), rate=25, noise=3, dusk=0)
    large = repeat(piece, folder / "large.mp4", 6, seconds=10)
    return [
        Result(f"Events shown, of {EVENTS}, against 8 frames of every 30 s", seen_evenly, seen),
        Result("Events shown, against all", EVENTS, seen, least=1),
        Result("Frames shown", len(evenly), len(times), most=0.25),
        Result("The change pass, 1280x720 at 25 frames a second (s)", *_time_pass(large, options.repeats), most=1.3),
        Result("The change pass, 320x180 at 5 frames a second (s)", *_time_pass(night, options.repeats)),
        Result("Peak host memory, 20 minutes against 2 (MiB)", short_memory, memory, most=1.1),
        Result("Peak host memory, 200 minutes against 20 (MiB)", memory, long_memory, most=1.1),
    ]


def _scan(video: Path, folder: Path) -> tuple[list[float], float]:
    """The times of the frames that are shown, and the peak memory. The model is a mock in this process."""
    with Watchman() as server, (output := folder / "out.json").open("w") as file:
        command = [sys.executable, str(APP), "scan", str(video), "--backend", server.url, "--no-history", "--json"]
        scan, peak = subprocess.Popen(command, stdout=file), 0.0
        while scan.poll() is None:
            peak = max(peak, host_memory(scan.pid))
            time.sleep(0.05)
    return [time for window in json.loads(output.read_text())["windows"] for time in window["timestamps"]], peak


def _time_pass(video: Path, repeats: int) -> tuple[float, float]:
    """Decoding alone, on every core, and then the pass as a scan runs it."""
    alone, ours, file, never = [], [], Attachment(video, video.name), threading.Event()
    with contextlib.closing(MediaLoader(Settings())) as loader:
        source = loader.open(0, file, never).source
        for _ in range(repeats):
            started = time.perf_counter()
            with av.open(str(video)) as container:
                container.streams.video[0].thread_type = "AUTO"
                sum(1 for _ in container.decode(video=0))
            alone.append((decoded := time.perf_counter()) - started)
            list(loader.stream("changes", file, (source, range(len(source.times))), never))
            ours.append(time.perf_counter() - decoded)
    return statistics.median(alone), statistics.median(ours)
