"""On a real card: times the candidate tiles of each product, and prints the card's entry for `kernels/tiles.py`."""

import argparse
import itertools
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace

import torch
import triton.testing

from benchmarks.result import CannotRunError, Result
from models.checkpoints.formats import INT8_ROWS, Format, Kind
from models.engine.kernels import experts, products, sums, tiles
from models.engine.kernels.tiles import FEW_ROWS, MANY_ROWS, Tile
from models.engine.packed import Matrix

FORMATS: dict[Kind, Format] = {
    "int8": INT8_ROWS,
    "fp8": Format("fp8", 128, 128),
    "int4": Format("int4", 128, 1, "float16", True),
}
PRODUCTS = ((4608, 3584, False), (3584, 3584, False), (37888, 3584, True), (3584, 18944, False))  # of the 7B's layer
LAYERS = 4  # so that the weights do not stay in the card's cache
CHOICES = {"outputs": (32, 64, 128), "columns": (64, 128, 256), "warps": (2, 4, 8), "stages": (2, 3, 4, 5)}


def run(options: argparse.Namespace, folder: Path) -> list[Result]:
    if not torch.cuda.is_available():
        raise CannotRunError("it needs a real GPU")
    card, capability = torch.cuda.get_device_properties(0), torch.cuda.get_device_capability(0)
    choices = CHOICES | {"programs": tuple(card.multi_processor_count * count for count in (1, 2, 3, 4, 6, 8))}
    example = torch.empty(0, dtype=torch.bfloat16, device="cuda")
    table = {key: tiles.tile_for(*key, example) for key in tiles.TILES[8, 6]}
    tiles.TILES[capability], results = table, []
    for (kind, rows), before in table.items():
        step = _step(kind, 1 if rows == FEW_ROWS else MANY_ROWS)
        times = {before: _time(step)}
        for _, (field, values) in itertools.product(range(2), choices.items()):  # one field at a time, twice over
            best = min(times, key=times.__getitem__)
            for tile in {Tile(**best._asdict() | {field: value}) for value in values} - {*times}:
                table[kind, rows] = tile
                times[tile] = _time(step)
        table[kind, rows] = best = min(times, key=times.__getitem__)
        results.append(
            Result(
                f"Milliseconds, {kind}, {rows} rows, the table's tile against the best",
                times[best],
                times[before],
                most=1.05,
            )
        )
    print(f"    {capability}: {{  # {card.name}")
    for (kind, rows), tile in table.items():
        print(f'        ("{kind}", {"FEW_ROWS" if rows == FEW_ROWS else "MANY_ROWS"}): Tile{tuple(tile)},')
    print("    },")
    return results


def _time(step: Callable[[], object]) -> float:
    try:
        return float(triton.testing.do_bench_cudagraph(step, return_mode="median"))
    except triton.runtime.errors.OutOfResources:  # the tile needs more shared memory than the card has
        return float("inf")


def _step(kind: Kind, rows: int) -> Callable[[], object]:
    """Some layers' products. Plain weights go through our kernel only as experts, so those are Qwen3-VL-30B-A3B's."""

    def noise(*shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device="cuda")

    if kind == "plain":
        stacks = [
            SimpleNamespace(num_experts=128, gate_up_proj=noise(128, 1536, 2048), down_proj=noise(128, 2048, 768))
            for _ in range(LAYERS)
        ]
        hidden, route = noise(rows, 2048), experts.route(noise(rows, 128), 8)
        return lambda: [experts.decode(stack, hidden, *route) for stack in stacks]
    calls = [
        (noise(rows, columns), Matrix.empty(FORMATS[kind], outputs, columns, torch.device("cuda")), None, gated)
        for outputs, columns, gated in PRODUCTS * LAYERS
    ]
    return lambda: [sums.add(None, products.multiply(*call), torch.bfloat16) for call in calls]
