"""Simulated: the kernels, bytes and waits that one more layer adds to a token, and a packed checkpoint's memory."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.result import Result
from tests.simulator import Rig
from tests.support import checkpoints, packing
from tests.support.harness import running, user

WIDTH, TOKENS = 512, 2
EXPERTS = {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 256, "head_dim": 128}
Builder = Callable[[Path, int], Path]


class Cost(NamedTuple):
    kernels: float  # launched by the host or held in a graph
    bytes: float
    waits: float


def cost_of_a_token(engine: Any, machine: Any) -> Cost:
    """From two answers that differ only in length, so that the prompt cancels out."""
    engine.engine.eos_ids, totals = set(), []
    for tokens in (2, 2 + TOKENS):
        engine.engine.inbox.put(engine.engine.prefix_cache.clear)
        before = _counts(machine)
        engine.ask(user("Go on."), tokens=tokens)
        totals.append(_difference(_counts(machine), before))
    return _difference(totals[1], totals[0], TOKENS)


def _counts(machine: Any) -> Cost:
    return Cost(machine.launches + machine.graph_kernels, machine.bytes_moved, machine.host_syncs)


def _difference(more: Cost, less: Cost, count: int = 1) -> Cost:
    return Cost(*((one - other) / count for one, other in zip(more, less, strict=True)))


def _dense(folder: Path, layers: int) -> Path:
    return checkpoints.qwen2(folder, layers=layers, width=WIDTH)


def _w4a16(folder: Path, layers: int) -> Path:
    return packing.with_compressed_tensors(_dense(folder / "source", layers), folder, "W4A16")[0]


def _mixture(folder: Path, layers: int) -> Path:
    return checkpoints.qwen3(folder, "Qwen3VLMoe", layers=layers, width=WIDTH, **EXPERTS)


def run(options: argparse.Namespace, folder: Path) -> list[Result]:
    attention = 3 * WIDTH**2  # the weights of four heads and two KV heads
    dense = attention + 9 * WIDTH**2
    mixture = attention + WIDTH * (
        EXPERTS["num_experts"] + 3 * EXPERTS["num_experts_per_tok"] * EXPERTS["moe_intermediate_size"]
    )
    cases: dict[str, tuple[Builder, str, int, int, float]] = {  # the weights that a token uses, and the targets
        "16 bits": (_dense, "none", dense, 12, 1.2),
        "8 bits": (_dense, "8bit", dense, 12, 0.7),
        "a W4A16 checkpoint": (_w4a16, "none", dense, 12, 0.45),
        "experts": (_mixture, "none", mixture, 22, 1.3),
        "experts in 8 bits": (_mixture, "8bit", mixture, 22, 0.8),
        "experts in 4 bits": (_mixture, "4bit", mixture, 12, 0.35),
    }
    results = []
    for name, (build, quantize, weights, most_kernels, most_bytes) in cases.items():
        models = [build(folder / f"{name}-{layers}", layers) for layers in (3, 4)]
        plain, ours = (_cost_of_a_layer(models, folder, quantize, kernels) for kernels in ("off", "auto"))
        results += [
            Result(
                f"Kernels a layer, simulated, {name}", plain.kernels, ours.kernels, most=most_kernels / plain.kernels
            ),
            Result(f"Bytes a layer, simulated, {name}, on the plain path", 2 * weights, plain.bytes),
            Result(f"Bytes a layer, simulated, {name}", 2 * weights, ours.bytes, most=most_bytes),
            Result(f"Waits a token with one more layer, simulated, {name}", 1, 1 + ours.waits, most=1),
        ]
    return results + _memory(folder / "memory")


def _cost_of_a_layer(models: list[Path], folder: Path, quantize: str, kernels: str) -> Cost:
    """On the plain path too, with batched attention going row by row."""
    costs = []
    for model in models:
        machine = Rig(folder / "rig", "24GiB", triton=True).attach()
        with running(model, dtype="bfloat16", quantize=quantize, kernels=kernels, max_batch=1) as engine:
            assert engine.plan.kernels == (kernels == "auto"), engine.plan.notes
            costs.append(cost_of_a_token(engine, machine))
    return _difference(costs[1], costs[0])


def _memory(folder: Path) -> list[Result]:
    """All that is on the card after loading, without graphs, against the size of the weights' file."""
    source, results = _dense(folder / "source", 4), []
    layouts: dict[str, Callable[[Path], tuple[Path, Path]]] = {
        "W4A16": lambda own: packing.with_compressed_tensors(source, own, "W4A16"),
        "FP8": lambda own: packing.in_fp8_blocks(source, own),
        "GPTQ": lambda own: packing.packed(source, own, "gptq", group_size=128),
        "AWQ": lambda own: packing.packed(source, own, "awq", group_size=128),
    }
    for name, pack in layouts.items():
        model, _ = pack(folder / name)
        machine = Rig(folder / "rig", "24GiB", triton=True).attach()
        with running(model, graphs="off", max_batch=1):  # in float32, as the file has its other weights
            size = (model / "model.safetensors").stat().st_size
            results.append(Result(f"Bytes in memory against the file, {name}", size, machine.cards[0].used, most=1.05))
    return results
