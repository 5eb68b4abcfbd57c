"""Host memory and time for a 40-minute video, against a 4-minute one."""

import argparse
import contextlib
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import av
import psutil

from benchmarks.result import Result
from tests.support import checkpoints, clips
from tests.support.program import EXACT, Server, asking, part

MINUTES = (4, 40)


def run(options: argparse.Namespace, folder: Path) -> list[Result]:
    model = checkpoints.qwen2(folder / "model", layers=2, limit=32768)
    minute = clips.clip(folder / "minute.mp4", 60, (1280, 720), options={"g": "50"})
    (short_memory, short_time), (long_memory, long_time) = (
        _measure(model, repeat(minute, folder / f"{minutes}.mp4", minutes), folder / str(minutes))
        for minutes in MINUTES
    )
    return [
        Result("Peak host memory, 40 minutes against 4 (MiB)", short_memory, long_memory, most=1.2),
        Result("Time to the answer, 40 minutes against 4 (s)", short_time, long_time, most=10),
    ]


def repeat(piece: Path, target: Path, count: int, seconds: int = 60) -> Path:
    with av.open(str(target), "w") as new:
        for number in range(count):
            with av.open(str(piece)) as old:
                stream = new.streams[0] if number else new.add_stream_from_template(old.streams.video[0])
                for packet in (packet for packet in old.demux() if packet.size):
                    assert packet.pts is not None and packet.dts is not None and packet.time_base
                    shift = int(seconds * number / packet.time_base)
                    packet.pts, packet.dts, packet.stream = packet.pts + shift, packet.dts + shift, stream
                    new.mux(packet)
    return target


def host_memory(pid: int) -> float:
    """Resident MiB of a process and all that it has started."""
    total, root = 0, psutil.Process(pid)
    for process in (root, *root.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += process.memory_info().rss
    return total / 2**20


def _measure(model: Path, video: Path, folder: Path) -> tuple[float, float]:
    with (
        Server(folder, "--model", model, "--gpus", "cpu", *EXACT, "--max-frames", 768) as server,
        ThreadPoolExecutor() as pool,
    ):
        started, peak = time.perf_counter(), 0.0
        reply = pool.submit(server.chat, asking("Describe the video.", part(video, "video")))
        while not reply.done():
            peak = max(peak, host_memory(server.process.pid))
            time.sleep(0.05)
        assert reply.result().usage.prompt_tokens > 20_000
        return peak, time.perf_counter() - started
