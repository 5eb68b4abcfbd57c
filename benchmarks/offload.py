"""Offloaded experts: the bytes that cross to a simulated card, and a token's experts on this CPU."""

import argparse
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from benchmarks.result import Result
from models.checkpoints.formats import INT4_GROUPS, INT8_ROWS, PLAIN, Format
from models.engine.kernels.cpu.experts import Experts
from models.engine.packed import Matrix, PackedExperts
from tests.support.harness import running, user
from tests.support.offloading import BUILDERS, OPTIONS, tight_rig

# Qwen3-VL-30B-A3B's experts. There are enough of them that the processor's caches hold none when its turn comes again.
WIDTH, INNER, CHOSEN, COUNT, ROUNDS = 2048, 768, 8, 128, 4
FORMATS = {"bfloat16": replace(PLAIN, scale_dtype="bfloat16"), "8 bits": INT8_ROWS, "4 bits": INT4_GROUPS}


def run(options: argparse.Namespace, folder: Path) -> list[Result]:
    return [*(_on_the_cpu(name, format) for name, format in FORMATS.items()), *_crossing(folder)]


def _on_the_cpu(name: str, format: Format) -> Result:
    """The baseline reads as many bytes in one call, on the same threads."""
    module = PackedExperts(SimpleNamespace(num_experts=COUNT, act_fn=torch.nn.SiLU()))
    module.gate_up_proj = Matrix.empty(format, COUNT * 2 * INNER, WIDTH, torch.device("cpu"))
    module.down_proj = Matrix.empty(format, COUNT * WIDTH, INNER, torch.device("cpu"))
    tensors = [*module.gate_up_proj.tensors.values(), *module.down_proj.tensors.values()]
    for tensor in tensors:
        tensor.fill_(0.01 if tensor.is_floating_point() else 3)
    experts, turns = Experts(module, module.forward), torch.randperm(COUNT).view(-1, 1, CHOSEN)
    hidden, weights = torch.randn(1, WIDTH).bfloat16(), torch.full((1, CHOSEN), 1 / CHOSEN).bfloat16()
    as_many = torch.ones(len(turns), sum(tensor.nbytes for tensor in tensors) // len(turns) // 4)
    reading = _median_seconds(lambda turn: as_many[turn].sum(), len(turns))
    running = _median_seconds(lambda turn: experts(hidden, turns[turn], weights), len(turns))
    return Result(f"Seconds for a layer's experts on the CPU in {name}, against reading them", reading, running, most=2)


def _median_seconds(work: Callable[[int], Any], turns: int) -> float:
    seconds = []
    for turn in list(range(turns)) * ROUNDS:
        start = time.perf_counter()
        work(turn)
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def _crossing(folder: Path) -> list[Result]:
    model = BUILDERS["qwen3-moe"](folder / "model")
    machine = tight_rig(folder / "rig", model, 1, 3, OPTIONS).attach()
    with running(model, **OPTIONS) as engine:
        engine.engine.eos_ids, plan = set(), engine.plan

        def sent(text: str, tokens: int) -> int:
            before = machine.bytes_from_host
            engine.ask(user(text), tokens=tokens)
            return int(machine.bytes_from_host - before)

        sent("7" * 100, 1)
        for_a_token = (sent("A", 9) - sent("B", 1)) / 8
        for_a_chunk = sent("8" * (plan.shape.chunk - 30), 1)
    activations = sum(bool(part.offloaded) for part in plan.footprint.parts) * plan.footprint.width * 4
    return [
        Result("Bytes to the card for a token, simulated, against its activations", activations, for_a_token, most=1.1),
        Result(
            "Bytes to the card for a chunk, simulated, against the experts",
            plan.offloaded_bytes,
            for_a_chunk,
            most=1.01,
        ),
    ]
