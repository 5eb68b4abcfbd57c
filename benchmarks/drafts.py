"""Real weights: what lookup and a prediction gain, and what drafts cost. Simulated: a verifying step's bytes."""

import argparse
import statistics
import time
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from gradio import media

from benchmarks.result import Result
from models.conversation import Sender
from models.engine.attention import verifying
from models.engine.drafts.base import Draft, Drafter
from models.engine.drafts.length import Speculation
from tests.simulator import Rig
from tests.support import checkpoints, pdfs
from tests.support.harness import running, user

TOKENS, USERS, CONTEXT, DRAFTED = 96, 32, 8000, 4
STORY = "Write a long story about a lighthouse keeper."
PAGE = [
    "The harbour office opens at seven in the morning.",
    "Every boat that comes in has to report its length,",
    "its cargo and the number of people on board. Fees",
    "are paid by the day, and fishing boats pay half.",
    "In a storm the outer berths are closed, and the",
    "keeper raises a red flag on the northern pier.",
]


class AlwaysWrong(Drafter):
    def propose(self, tokens: list[int], most: int) -> Draft:
        return Draft([0] * most, "wrong", 0.9)


def run(options: argparse.Namespace, folder: Path) -> list[Result]:
    with running(options.model, gpus=options.gpus, dtype="auto", draft="auto", max_batch=USERS) as model:
        results = [*_gains(model, options, folder), *_costs(model, options.repeats)]
    return [*results, _bytes(folder)]


def _per_pass(reply: Any) -> float:
    return float(reply.completion_tokens / (reply.completion_tokens - reply.accepted_tokens))


def _without_drafts(model: Any) -> Any:
    return mock.patch.object(model.engine, "drafting", None)


def _gains(model: Any, options: argparse.Namespace, folder: Path) -> list[Result]:
    question = user(options.video or Path(media.get_video("world.mp4")), "Describe this video in detail.")
    with _without_drafts(model):
        plain = model.ask(question, tokens=TOKENS, max_frames=2)
    described = model.ask(question, tokens=TOKENS, max_frames=2)
    predicted = model.ask(question, tokens=TOKENS, max_frames=2, request={"prediction": plain.text})
    pdfs.pdf(page := folder / "page.pdf", pages=1, size=(420, 420), texts=["\n".join(PAGE)])
    transcribed = model.ask(user(page, "Transcribe the text of this page."), tokens=TOKENS)
    return [
        Result("Tokens for each pass, describing a video, by lookup", 1, _per_pass(described)),
        Result("Tokens for each pass, with a right prediction", 1, _per_pass(predicted), least=4),
        Result("Tokens a second, with that prediction", plain.tokens_per_second, predicted.tokens_per_second),
        Result("Tokens for each pass, transcribing a page that has a text layer", 1, _per_pass(transcribed)),
    ]


def _costs(model: Any, repeats: int) -> list[Result]:
    model.engine.eos_ids, drafting = set(), model.engine.drafting

    def rate(users: int, tokens: int) -> float:
        start, sender = time.perf_counter(), Sender(user=str(time.time()))  # with caches of its own
        questions = [user(f"{number}. {STORY}") for number in range(users)]
        replies = model.ask_together(*questions, tokens=tokens, request={"sender": sender})
        return float(sum(reply.completion_tokens for reply in replies) / (time.perf_counter() - start))

    def wrong(_: Any) -> Speculation:
        return Speculation([AlwaysWrong()], drafting.costs)

    rounds = []
    for _ in range(repeats):
        with _without_drafts(model):
            alone, together = rate(1, 2 * TOKENS), rate(USERS, 16)
        with mock.patch.object(drafting, "for_sequence", wrong):
            misled = rate(1, 2 * TOKENS)
        rounds.append((alone, misled, together, rate(USERS, 16)))
    alone, misled, together, with_drafts = map(statistics.median, zip(*rounds, strict=True))
    return [
        Result("Tokens a second with a drafter that is always wrong", alone, misled, least=0.95),
        Result(f"Tokens a second with {USERS} users", together, with_drafts, least=0.95),
    ]


def _bytes(folder: Path) -> Result:
    """With the kernels, on a cache that is taken to be full."""
    model = checkpoints.qwen2(folder / "model", layers=2, width=1024, limit=2 * CONTEXT)
    machine, moved = Rig(folder / "rig", "24GiB", triton=True).attach(), []
    with running(model, dtype="bfloat16", draft="auto", max_batch=1, graphs="off") as engine:
        runner, cache = engine.runner, engine.runner.new_cache()
        cache.resize(CONTEXT + DRAFTED + 1)
        for buffer in cache.buffers.values():
            buffer.zero_()
        for drafted in (0, DRAFTED):
            before = machine.bytes_moved
            with torch.inference_mode(), verifying(drafted > 0):
                rows = runner.verifying_rows(cache, [1] * (1 + drafted), CONTEXT, CONTEXT)
                runner.logits(runner.run_eagerly(runner.batch(rows)))()
            moved.append(machine.bytes_moved - before)
    measure = f"Bytes of a step with {DRAFTED} drafted tokens at {CONTEXT:,} of context, simulated"
    return Result(measure, moved[0], moved[1], most=1.2)
