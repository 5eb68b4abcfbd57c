"""Real weights and real clips: SmolVLM2-500M describes them with the 256M as its drafter, and without drafts."""

import argparse
import time
from pathlib import Path
from typing import Any
from unittest import mock

from gradio import media

from benchmarks.result import Result
from tests.support.harness import running, user

MODEL, DRAFTER = (f"HuggingFaceTB/SmolVLM2-{size}-Video-Instruct" for size in ("500M", "256M"))
QUESTION, TOKENS, FRAMES, MOST_CLIPS = "Describe this video in detail.", 96, 2, 3


def run(options: argparse.Namespace, folder: Path) -> list[Result]:
    """The model has read each prompt before it is timed, and the drafter has not. On a CPU the time is the CPU's."""
    clips = sorted(options.clips.glob("*.mp4")) if options.clips else [Path(media.get_video("world.mp4"))]
    with running(MODEL, gpus=options.gpus, dtype="auto", draft=DRAFTER, max_batch=1) as model:
        clock = time.process_time if model.plan.on_cpu else time.perf_counter

        def timed(clip: Path, tokens: int = TOKENS) -> tuple[Any, float]:
            start = clock()
            return model.ask(user(clip, QUESTION), tokens=tokens, max_frames=FRAMES), clock() - start

        plain, drafted = [], []
        for clip in clips[:MOST_CLIPS]:
            with mock.patch.object(model.engine, "drafting", None):
                timed(clip, tokens=1)
                plain.append(timed(clip))
            drafted.append(timed(clip))
    written = sum(reply.completion_tokens for reply, _ in drafted)
    passes = written - sum(reply.accepted_tokens for reply, _ in drafted)
    return [
        Result("Tokens for each pass of the 500M, drafted by the 256M", 1, written / passes, least=2),
        Result("Tokens a second, against no drafts", _rate(plain), _rate(drafted), least=0.95),
    ]


def _rate(answers: list[tuple[Any, float]]) -> float:
    return float(sum(reply.completion_tokens for reply, _ in answers) / sum(seconds for _, seconds in answers))
