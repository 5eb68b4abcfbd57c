"""Simulated: whether four cards add up for 32 users who are being answered at once."""

import argparse
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks.overlap import clock
from benchmarks.result import Result
from tests.simulator import Rig
from tests.support import checkpoints
from tests.support.harness import running, user

USERS, TOKENS = 32, 96


class Run(NamedTuple):
    overlap: float
    tokens_per_second: float  # on the simulator's clock
    launches: float  # a token


def run(options: argparse.Namespace, folder: Path) -> list[Result]:
    torch.set_num_threads(1)  # the simulator's clock is one thread's CPU time
    model = checkpoints.qwen2(folder / "model", layers=28, width=128)
    one, four = (_run(model, folder, cards) for cards in (1, 4))
    return [
        Result(f"Overlap, simulated, {USERS} users on four cards against one", one.overlap, four.overlap, least=2.5),
        Result("Their tokens a second, likewise", one.tokens_per_second, four.tokens_per_second, least=1.5),
        Result("Their launches a token, likewise", one.launches, four.launches, most=round(60 / one.launches, 2)),
    ]


def _run(model: Path, folder: Path, cards: int) -> Run:
    machine = Rig(folder / f"rig{cards}", f"{cards}x24GiB").attach()
    with running(model, max_batch=USERS) as engine:
        engine.engine.eos_ids = set()
        start, launches = clock(machine), machine.launches
        engine.ask_together(*(user(f"Question {number}?") for number in range(USERS)), tokens=TOKENS)
        work, elapsed = (now - before for now, before in zip(clock(machine), start, strict=True))
    return Run(work / elapsed, USERS * TOKENS / elapsed, (machine.launches - launches) / (USERS * TOKENS))
