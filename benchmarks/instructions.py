"""Compiled, without a card: the instructions that the loop of an int4 product spends on each weight, for one row."""

import argparse
import re
from pathlib import Path
from types import SimpleNamespace

import torch

from benchmarks.result import Result
from models.checkpoints.formats import Format
from models.engine.kernels import experts, products
from models.engine.packed import Matrix, PackedExperts
from models.engine.transfer import CPU
from tests.support.compiling import Compiled, compiling_for

CARDS = {"RTX 3090": (8, 6), "RTX 4090": (8, 9), "A100": (8, 0), "H100": (9, 0)}
CASES = ("with zero points", "without zero points", "an expert with zero points")
# The same counts for release 4d57413, with Triton 3.8.0.
RELEASE = {
    "RTX 3090": (5.5, 4.516, 5.5),
    "RTX 4090": (5.5, 4.516, 5.5),
    "A100": (6.484, 5.422, 6.469),
    "H100": (5.672, 4.625, 6.719),
}
INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+ )?([A-Z0-9]+)([^;]*);")  # address, name, operands


def run(options: argparse.Namespace, folder: Path) -> list[Result]:
    return [
        Result(f"Instructions a weight, int4, {card}, {case}", before, instructions_per_weight(kernel), most=1)
        for card, capability in CARDS.items()
        for case, before, kernel in zip(CASES, RELEASE[card], _compile(capability), strict=True)
    ]


def instructions_per_weight(kernel: Compiled) -> float:
    """Counts, over all of a program's threads, the innermost loop that uses the tensor cores."""
    code = [(int(address, 16), name, rest) for address, name, rest in INSTRUCTION.findall(kernel.disassemble())]
    jumps = [(int(rest.rpartition("0x")[2], 16), address) for address, name, rest in code if name == "BRA"]
    loops = [[name for address, name, _ in code if first <= address <= last] for first, last in jumps]
    length = min(len(loop) for loop in loops if any(name.endswith("MMA") for name in loop))
    *_, outputs, columns = kernel.constants.values()
    return float(length * kernel.threads / (outputs * columns))


def _compile(capability: tuple[int, int]) -> list[Compiled]:
    """Compiles a kernel for each case: the gate and up product of Qwen2-VL-7B, or of Qwen3-VL-30B-A3B's experts."""
    formats = [Format("int4", 128, 1, "float16", has_zeros) for has_zeros in (True, False)]
    module = PackedExperts(SimpleNamespace(num_experts=2, act_fn=None))
    module.gate_up_proj = Matrix.empty(formats[0], 3072, 2048, CPU)
    module.down_proj = Matrix.empty(formats[0], 4096, 768, CPU)
    row = torch.empty(1, 3584, dtype=torch.bfloat16)
    with compiling_for(capability) as compiled:
        for format in formats:
            products.multiply(row, Matrix.empty(format, 37888, 3584, CPU), None, gated=True)
        experts.decode(module, row.new_empty(1, 2048), torch.empty(1, 8, dtype=torch.int32), row.new_empty(1, 8))
    return list(compiled[: len(CASES)])
