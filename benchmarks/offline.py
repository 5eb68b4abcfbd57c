"""Real weights: the start with a cached model and a hub that accepts a connection and stays silent."""

import argparse
import select
import socket
import statistics
import time
from pathlib import Path

from benchmarks.result import Result
from models.checkpoints.checkpoint import Checkpoint
from tests.support.program import Server


def run(options: argparse.Namespace, folder: Path) -> list[Result]:
    Checkpoint.find(options.model).fetch(lambda _: None)

    def start(env: dict[str, str]) -> float:
        """From the start of `python app.py` until /health says that it is ready."""
        started = time.perf_counter()
        with Server(folder, "--model", options.model, "--gpus", options.gpus, env=env):
            return time.perf_counter() - started

    with socket.create_server(("127.0.0.1", 0)) as hub:  # the kernel accepts connections, and nobody reads them
        silent = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.getsockname()[1]}", "NO_PROXY": "127.0.0.1"}
        rounds = [[start(silent | {"HF_HUB_OFFLINE": off}) for off in "10"] for _ in range(options.repeats)]
        if select.select([hub], [], [], 0)[0]:
            raise RuntimeError("the hub was called")
    offline, ours = map(statistics.median, zip(*rounds, strict=True))
    return [Result("Seconds to start with a silent hub, against HF_HUB_OFFLINE=1", offline, ours, most=1.2)]
