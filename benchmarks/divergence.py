"""How far quantization moves SmolLM2-135M's real weights from float32: the mean KL divergence of the next token."""

import argparse
import copy
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.result import Result
from models.checkpoints.formats import INT4_GROUPS, INT8_ROWS
from models.engine.loading import packing
from models.engine.loading.rounding import rounded
from models.engine.packed import PackedLinear
from models.families.base import ModelInput
from models.families.weights import SavedMatrix
from tests.simulator import Rig
from tests.support.harness import running
from tests.support.program import ROOT, SMOLLM

TOKENS, TARGET = 1024, 0.005


@torch.no_grad()
def run(options: argparse.Namespace, folder: Path) -> list[Result]:
    """On the start of the Apache licence. The last case gives the model an 8-bit head, as an untied one gets."""
    text = " ".join((ROOT / "LICENSE").read_text().split())
    ids = transformers.AutoTokenizer.from_pretrained(SMOLLM)(text, return_tensors="pt").input_ids[:, :TOKENS]
    stock = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    exact = stock(ids).logits[0].log_softmax(1)

    def between(other: torch.Tensor) -> float:
        return float((exact.exp() * (exact - other)).sum(1).mean())

    def divergence(engine: Any) -> float:
        return between(_logits(engine, ids).log_softmax(1))

    Rig(folder / "rig", "24GiB").attach()
    found = {}
    for dtype, quantize in (("bfloat16", "none"), ("bfloat16", "8bit"), ("float16", "8bit"), ("bfloat16", "4bit")):
        with running(SMOLLM, dtype=dtype, quantize=quantize, graphs="off") as engine:
            found[dtype, quantize] = divergence(engine)
    in_groups = _with_groups(stock, ids).log_softmax(1)
    head = {"lm_head.weight": SavedMatrix(tuple((weight := stock.lm_head.weight.data).shape), [], [weight])}
    engine.runner.model.lm_head = PackedLinear(weight.shape[1], len(weight), None)
    formats, devices = dict.fromkeys(head, INT8_ROWS), dict.fromkeys(head, engine.runner.head)
    packing.fill(engine.runner.model, head, formats, devices, True, lambda progress: None)
    return [
        *(
            Result(
                f"KL divergence, {dtype}, quantization {quantize}",
                TARGET,
                value,
                most=1 if quantize == "8bit" else None,
            )
            for (dtype, quantize), value in found.items()
        ),
        Result("KL divergence in 4 bits with an 8-bit head", found["bfloat16", "4bit"], divergence(engine), most=1.02),
        Result(
            "KL divergence in the experts' groups of 4 bits, against NF4",
            found["bfloat16", "4bit"],
            between(in_groups),
            most=1,
        ),
    ]


def _with_groups(stock: Any, ids: torch.Tensor) -> torch.Tensor:
    """Gives the logits in bfloat16, with every layer's matrices rounded as a mixture's are."""
    model = copy.deepcopy(stock).to(torch.bfloat16)
    for layer in model.model.layers.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.copy_(rounded(layer.weight, INT4_GROUPS).unpack(torch.bfloat16))
    return model(ids).logits[0].float()


def _logits(engine: Any, ids: torch.Tensor) -> torch.Tensor:
    """At every position of one chunk."""
    runner, hidden = engine.runner, []
    (cache := runner.new_cache()).resize(TOKENS)
    positions, embeds = (
        torch.arange(TOKENS)[None].to(runner.entry),
        runner.family.embed(runner.model, ids.to(runner.entry)),
    )
    with runner.model.model.norm.register_forward_hook(lambda *call: hidden.append(call[-1])):
        runner.family.prefill(runner.model, ModelInput(embeds, positions, cache, None, runner.transfers.bring))
    return runner.family.logits(runner.model, hidden[0])[0].cpu().float()
