"""A model with no family: a follow-up on this CPU, and the overlap of four simulated cards on a long prompt."""

import argparse
import time
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.overlap import clock, overlap_since
from benchmarks.result import Result
from tests.simulator import Rig
from tests.support import checkpoints, clips, generic_checkpoints
from tests.support.harness import running, said, user

FRAMES, TOKENS = 8, 8000


def run(options: argparse.Namespace, folder: Path) -> list[Result]:
    return [_follow_up(options.model, folder), *_overlap(folder)]


def _follow_up(name: str, folder: Path) -> Result:
    """SmolVLM2's real weights are saved as Idefics3, which is the same network and has no family."""
    transformers.Idefics3ForConditionalGeneration.from_pretrained(name).save_pretrained(model := folder / "idefics3")
    pictures = transformers.Idefics3ImageProcessor(do_image_splitting=False, max_image_size={"longest_edge": 512})
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    template = transformers.AutoProcessor.from_pretrained(name).chat_template
    transformers.Idefics3Processor(pictures, tokenizer, 64, template).save_pretrained(model)
    checkpoints.edit_config(model, _as_idefics3)
    question = user(clips.clip(folder / "clip.mp4", 20, (640, 360)), "Describe the video.")
    with running(model, gpus="cpu") as engine:
        assert not engine.plan.footprint.batched

        def seconds(*messages: Any) -> tuple[float, Any]:
            start = time.perf_counter()
            reply = engine.ask(*messages, tokens=1, max_frames=FRAMES)
            return time.perf_counter() - start, reply

        first, reply = seconds(question)
        second, _ = seconds(question, said(reply), user("What happens at the end?"))
    return Result("Seconds to a follow-up's first token, against the first question's", first, second, most=0.1)


def _as_idefics3(config: dict[str, Any]) -> None:
    config["model_type"] = "idefics3"


def _overlap(folder: Path) -> list[Result]:
    torch.set_num_threads(1)  # the simulator's clock is one thread's CPU time
    results = []
    for name in ("gemma4", "llava_onevision"):
        model = getattr(generic_checkpoints, name)(folder / name, layers=16, width=128, limit=2 * TOKENS)
        machine = Rig(folder / "rig", "4x24GiB").attach()
        with running(model) as engine:
            start = clock(machine)
            engine.ask(user("7" * TOKENS), tokens=1)
            results.append(Result(f"Overlap, simulated, {name}", 1, overlap_since(machine, start), least=2.5))
    return results
