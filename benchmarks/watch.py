"""`watch` on streams from mediamtx, with a mock server: how soon it tells, what it costs, and what it misses."""

import argparse
import contextlib
import random
import statistics
import subprocess
import sys
import time
from pathlib import Path

import psutil

from benchmarks.length import host_memory
from benchmarks.result import CannotRunError, Result
from tests.support import camera
from tests.support.program import until
from tests.support.streams import MEDIAMTX, Receiver, Relay, Watching, seconds_of
from tests.support.watchman import Watchman

STILL_SECONDS = 60
SHORT_SECONDS = 80  # by which the buffer is full
DECODING = """
import av, sys
with av.open(sys.argv[1], options={"rtsp_transport": "tcp"}) as stream:
    for _ in stream.decode(video=0):
        pass
"""


def run(options: argparse.Namespace, folder: Path) -> list[Result]:
    if not MEDIAMTX:
        raise CannotRunError("it needs mediamtx")
    results = []
    for measure in (_latency, _still, _faults, _growth):
        (own := folder / measure.__name__).mkdir()
        with Relay(own) as relay, Watchman() as model:
            results += measure(own, relay, model, ["--backend", model.url, "--find", "a red square", "--cooldown", 0])
    return results


def _latency(folder: Path, relay: Relay, model: Watchman, flags: list[object]) -> list[Result]:
    """Keyframes are ten seconds apart."""
    gate = relay.camera("gate", size=(1280, 720), codec=("-c:v", "libx264", "-tune", "zerolatency", "-g", "100"))
    waits: list[float] = []
    with Receiver() as hook, Watching(folder, f"gate={relay.url('gate')}", *flags, "--notify", hook.url):
        while len(waits) < 10:
            time.sleep(4.3)
            shown = gate.show()
            waits.append(until(lambda: hook.bodies[len(waits) :])[0]["at"] - shown)
    return [
        Result("From a thing's appearing until the webhook has it, the longest of ten (s)", 5, max(waits), most=1),
        Result("The median", 5, statistics.median(waits)),
    ]


def _still(folder: Path, relay: Relay, model: Watchman, flags: list[object]) -> list[Result]:
    """A clip of 1080p with a camera's noise and a burnt-in clock is played at 25 frames a second and 4 Mbit/s."""
    noisy = camera.film(folder / "noisy.mp4", 8, size=(1920, 1080), rate=25, noise=3, dusk=0, clock=0.03)
    coding = ["-c:v", "libx264", "-preset", "veryfast", "-bf", "0", "-g", "50", "-b:v", "4M"]
    subprocess.run(["ffmpeg", "-v", "error", "-i", noisy, *coding, folder / "still.mp4"], check=True)
    address = f"rtsp://127.0.0.1:{relay.port}/still"
    looping = ["ffmpeg", "-v", "error", "-re", "-stream_loop", "-1", "-i", str(folder / "still.mp4"), "-c", "copy"]
    relay.callback(subprocess.Popen([*looping, "-f", "rtsp", "-rtsp_transport", "tcp", address]).kill)
    until(lambda: relay.has("still"))
    url = relay.url("still", "s3cr%40t%23pw")
    with Watching(folder, f"still={url}", *flags) as watch:
        relay.callback((plain := subprocess.Popen([sys.executable, "-c", DECODING, url])).kill)
        asked = len(model.asked)
        time.sleep(10)
        before = _cpu_seconds(plain.pid), _cpu_seconds(watch.process.pid)
        time.sleep(STILL_SECONDS)
        decoding, watching = _cpu_seconds(plain.pid) - before[0], _cpu_seconds(watch.process.pid) - before[1]
    return [
        Result("A minute of a still 1080p camera, against decoding alone (CPU s)", decoding, watching, most=1.2),
        Result("Its requests, plus one", 1, 1 + len(model.asked) - asked, most=1),
    ]


def _cpu_seconds(pid: int) -> float:
    process = psutil.Process(pid)
    return float(sum(sum(one.cpu_times()[:4]) for one in (process, *process.children(recursive=True))))


def _faults(folder: Path, relay: Relay, model: Watchman, flags: list[object]) -> list[Result]:
    chance = random.Random(0)
    cameras = {name: relay.camera(name) for name in ("gate", "porch", "yard", "drive")}
    names = list(cameras)
    faults = dict(zip(chance.sample(range(2, 48), 12), ["kill"] * 2 + ["drop"] * 10, strict=True))
    shown = []
    with Watching(folder, *(f"{name}={relay.url(name)}" for name in names), *flags) as watch:
        for number in range(50):
            time.sleep(chance.uniform(1.5, 2.5))
            shown.append((name := names[number % 4], cameras[name].show()))
            if fault := faults.get(number):
                time.sleep(chance.uniform(0, 1))
            if fault == "drop":
                (dropped := cameras[chance.choice(names)]).close()
                dropped.connect()
            elif fault == "kill":
                watch.kill()
                watch.start(waits=False)
        time.sleep(20)
    events = watch.events()
    accounted = told = 0
    for name, at in shown:
        own = [one for one in events if one["camera"] == name]
        count = sum(one["event"] == "match" and at - 2 < seconds_of(one["clock"]) < at + 3 for one in own)
        told += count == 1
        accounted += count == 1 or (not count and any(start <= at + 2 and at <= end for start, end in _gaps(own)))
    return [
        Result("Events of 50 that are told once, or lie in a reported gap", 50, accounted, least=1),
        Result("Those that are told once", 50, told),
        Result("Matches in all, against those", told, sum(one["event"] == "match" for one in events), most=1),
    ]


def _gaps(events: list[dict[str, str]]) -> list[tuple[float, float]]:
    clocks = [seconds_of(one["clock"]) for one in events if one["event"] in ("offline", "online")]
    skipped = [(seconds_of(one["clock"]), seconds_of(one["until"])) for one in events if "until" in one]
    return [*zip(clocks[::2], clocks[1::2], strict=False), *skipped]


def _growth(folder: Path, relay: Relay, model: Watchman, flags: list[object]) -> list[Result]:
    """An event comes every ten seconds. Each figure is the highest of the last twenty seconds."""
    gate = relay.camera("gate", size=(640, 360))
    memory, disk = [], []
    with Watching(folder, f"gate={relay.url('gate')}", *flags) as watch:
        for second in range(10 * SHORT_SECONDS):
            if second % 10 == 0:
                gate.show()
            time.sleep(1)
            memory.append(host_memory(watch.process.pid))
            with contextlib.suppress(FileNotFoundError):
                size = sum(path.stat().st_size for path in (folder / "data").rglob("*")) / 2**20
            disk.append(size)
    return [
        Result(
            f"{name} after ten times as long (MiB)", max(figures[:SHORT_SECONDS][-20:]), max(figures[-20:]), most=1.1
        )
        for name, figures in (("Memory", memory), ("Disk", disk))
    ]
