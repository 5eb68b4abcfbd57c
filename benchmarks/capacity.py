"""Simulated: the longest prompt that is answered on the same four small cards."""

import argparse
import bisect
from pathlib import Path

import torch
import transformers

from benchmarks.result import Result
from tests.simulator import Rig
from tests.support import checkpoints, stock
from tests.support.harness import running, user

FREE, STEP = "4x32MiB", 128
# Qwen2-VL-7B at a sixteenth of its width, with its proportions: a wide feed-forward, and 7 heads to each KV head.
SIZES = {
    "width": 224,
    "intermediate_size": 1184,
    "num_attention_heads": 7,
    "num_key_value_heads": 1,
    "vocab_size": 9504,
}


def run(options: argparse.Namespace, folder: Path) -> list[Result]:
    model = checkpoints.qwen2(folder / "model", layers=28, limit=32768, **SIZES)
    Rig(folder / "ours", "4x24GiB", free=FREE).attach()
    with running(model, dtype="bfloat16", quantize="none", reserve="1MiB") as engine:
        ours = engine.ask(user("7" * (engine.plan.shape.context - 16)), tokens=2).prompt_tokens

    Rig(folder / "stock", "4x24GiB", free=FREE).attach()
    processor = transformers.AutoProcessor.from_pretrained(model)
    spread = transformers.AutoModelForImageTextToText.from_pretrained(
        model, device_map="auto", dtype=torch.bfloat16, use_kernels=False
    )

    def fails(length: int) -> bool:
        inputs = stock.template_inputs(spread, processor, [user("7" * length)], [])
        try:
            spread.generate(**inputs.to(spread.device), max_new_tokens=2, do_sample=False)
        except torch.OutOfMemoryError:
            return True
        return False

    lengths = range(STEP, ours, STEP)
    longest = lengths[bisect.bisect(lengths, False, key=fails) - 1]
    return [Result(f"Longest prompt, simulated, on {FREE} (tokens)", longest, ours, least=3)]
