"""What an idle server costs, and what a crowd, a flood of JSON and a long answer cost everyone else."""

import argparse
import json
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import httpx
import psutil

from benchmarks.result import Result
from models.media.loader import CORES
from models.protocol.requests import ChatRequest
from tests.support import checkpoints, clips
from tests.support.program import EXACT, Server, asking, part
from webapp.page.markdown import IncrementalMarkdown

IDLE_SECONDS, CROWD, FLOOD = 30, 40, 400_000


def run(options: argparse.Namespace, folder: Path) -> list[Result]:
    flood = json.dumps({"messages": [asking("a")] * FLOOD})
    parsing = _seconds(lambda: ChatRequest.model_validate_json(flood))
    videos = [part(clips.clip(folder / f"{n}.mp4", 8 + n / 10, (640, 360)), "video") for n in range(CROWD)]
    model = checkpoints.qwen2(folder / "model", layers=2)
    with (
        Server(folder, "--model", model, "--gpus", "cpu", *EXACT, "--max-queue", CROWD) as server,
        ThreadPoolExecutor(CROWD) as clients,
    ):
        idle = _idle_seconds(server)
        sending = clients.submit(httpx.post, f"{server.url}/v1/chat/completions", content=flood, trust_env=False)
        stall = _most(lambda: _seconds(server.health), until=sending.done)
        answers = [clients.submit(server.chat, asking("What happens?", video), max_tokens=1) for video in videos]
        decoders = _most(
            lambda: len(server.children("models.media.decode.decoder")), until=lambda: all(a.done() for a in answers)
        )
        assert sending.result().status_code == 400 and all(answer.result() for answer in answers)
    return [
        Result("An idle server's CPU time, against the time that passes (s)", IDLE_SECONDS, idle, most=0.01),
        Result(f"Decoders for {CROWD} videos at once, against the cores", CORES, decoders, most=2),
        Result("The slowest /health during a flood, against parsing that (s)", parsing, stall, most=0.1),
        Result(
            "An update of an answer, at 100,000 characters against 5,000 (s)", _update(5_000), _update(100_000), most=2
        ),
    ]


def _seconds(call: Callable[[], Any]) -> float:
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def _most(measure: Callable[[], float], until: Callable[[], bool]) -> float:
    most = measure()
    while not until():
        most = max(most, measure())
        time.sleep(0.01)
    return most


def _idle_seconds(server: Server) -> float:
    root = psutil.Process(server.process.pid)
    processes = [root, *root.children(recursive=True)]
    before = sum(sum(process.cpu_times()[:2]) for process in processes)
    time.sleep(IDLE_SECONDS)
    return sum(sum(process.cpu_times()[:2]) for process in processes) - before


def _update(characters: int) -> float:
    pieces, growing = (
        ["Some **bold** words, and a few more. " * 8 + "\n\n"] * (characters // 300),
        IncrementalMarkdown(),
    )
    growing.catch_up(pieces)
    started = time.perf_counter()
    for _ in range(100):
        pieces.append(" word")
        growing.catch_up(pieces)
    return (time.perf_counter() - started) / 100
