"""Simulated: how many cards work at once, on a long prompt, on a video, and in a model as deep as the 72B."""

import argparse
import os
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers

from benchmarks.result import Result
from models.hardware import gpus
from tests.simulator import Rig
from tests.support import checkpoints, clips, stock
from tests.support.harness import running, user

# The 72B reads four minutes of video in 26 chunks. Here they are shorter, as the model is narrower.
DEEP_CHUNKS, DEEP_CHUNK = 26, 64


def run(options: argparse.Namespace, folder: Path) -> list[Result]:
    torch.set_num_threads(1)  # the simulator's clock is one thread's CPU time
    model = checkpoints.qwen2(folder / "model", layers=28, width=128, limit=16384, tower_width=96, tower_depth=8)
    clip = clips.clip(folder / "clip.mp4", 24, (336, 196))
    cases = {
        "an 8,000-token prompt": (user("7" * 7990), 2.8),
        "a 48-frame video": (user(clip, "Describe the video."), 2.5),
    }
    machine = Rig(folder / "rig", "4x24GiB").attach()
    ours, shown = {}, {}
    with running(model) as engine:
        for name, (question, _) in cases.items():
            start = clock(machine)
            shown[name], ours[name] = engine.ask(question, tokens=1).media, overlap_since(machine, start)
    machine = Rig(folder / "rig", "4x24GiB", triton=True).attach()
    with running(model, quantize="8bit", max_batch=1, graphs="off") as engine:
        start, (question, least) = clock(machine), cases["an 8,000-token prompt"]
        engine.ask(question, tokens=1)
        in_8_bits = Result("Overlap, simulated, that prompt in 8 bits", 1, overlap_since(machine, start), least=least)

    processor = transformers.AutoProcessor.from_pretrained(model)
    spread = transformers.AutoModelForImageTextToText.from_pretrained(model, device_map="auto", use_kernels=False)
    results = []
    for name, (question, least) in cases.items():
        inputs, start = stock.template_inputs(spread, processor, [question], shown[name]), clock(machine)
        spread.generate(**inputs.to(spread.device), max_new_tokens=1, do_sample=False)
        results.append(Result(f"Overlap, simulated, {name}", overlap_since(machine, start), ours[name], least=least))
    return [*results, in_8_bits, *deep(folder)]


def deep(folder: Path) -> list[Result]:
    """Measures 80 layers, with the launch queue that a worker gets, and with CUDA's usual one."""
    model, results = checkpoints.qwen2(folder / "deep", layers=80, width=128), []
    for cards, least in ((4, 3.2), (8, 5.5)):
        deepened = gpus.launch_queue_environment(list(range(cards)))
        name = f"Overlap, simulated, 80 layers on {cards} cards"
        results.append(Result(name, 1, _deep_overlap(model, cards, deepened), least=least))
        usual = _deep_overlap(model, cards, {gpus.LAUNCH_QUEUES: "1x"})
        results.append(Result(f"{name}, with a launch queue of 1,024", 1, usual))
    return results


def _deep_overlap(model: Path, cards: int, variables: dict[str, str]) -> float:
    with mock.patch.dict(os.environ, variables):
        machine = Rig(model.parent / "rig", f"{cards}x24GiB").attach()
        with running(model, max_batch=1, graphs="off") as engine:
            engine.engine.shape = replace(engine.engine.shape, chunk=DEEP_CHUNK)
            start = clock(machine)
            engine.ask(user("7" * (DEEP_CHUNKS * DEEP_CHUNK - 40)), tokens=1)
            return overlap_since(machine, start)


def clock(machine: Any) -> tuple[float, float]:
    """The cards' summed work, and the time, once they are all idle."""
    for card in machine.cards:
        torch.cuda.synchronize(card.index)
    return sum(card.work_seconds for card in machine.cards), machine.report()["elapsed_seconds"]


def overlap_since(machine: Any, since: tuple[float, float]) -> float:
    work, elapsed = clock(machine)
    return (work - since[0]) / (elapsed - since[1])
