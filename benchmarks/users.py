"""Real weights: the tokens a second that one user gets, and eight together, beside `transformers serve`."""

import argparse
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.result import Result
from tests.support.program import Server, asking, run_json, transformers_serve

USERS, TOKENS = 8, 64
SUBJECTS = ("a lighthouse", "a fox", "a train", "a baker", "the sea", "a robot", "a garden", "a mountain")


def run(options: argparse.Namespace, folder: Path) -> list[Result]:
    flags = ["--model", options.model, "--gpus", options.gpus]
    dtype = run_json("plan", *flags)["dtype"]
    device = "cpu" if options.gpus == "cpu" else "auto"
    with Server(folder, *flags) as server, transformers_serve(folder, options.model, dtype, device) as peer:
        cases = [(side, users) for users in (1, USERS) for side in (server, peer)]
        for side in (server, peer):
            rate(side.client, options.model, 1)  # to warm up
        rounds = [[rate(side.client, options.model, users) for side, users in cases] for _ in range(options.repeats)]
    one, their_one, many, their_many = map(statistics.median, zip(*rounds, strict=True))
    return [
        Result(f"Tokens a second, {dtype}: {USERS} users against one", one, many, least=3),
        Result("Tokens a second, one user, against transformers serve", their_one, one),
        Result(f"Tokens a second, {USERS} users, against transformers serve", their_many, many, least=1),
    ]


def rate(client: Any, model: str, users: int) -> float:
    """All the answers' tokens, over the time from asking until the last answer is complete."""

    def ask(subject: str) -> int:
        messages = [asking(f"Write a long story about {subject}.")]
        answer = client.chat.completions.create(model=model, messages=messages, max_tokens=TOKENS, temperature=0)
        return int(answer.usage.completion_tokens)

    started = time.perf_counter()
    with ThreadPoolExecutor(users) as pool:
        return sum(pool.map(ask, SUBJECTS[:users])) / (time.perf_counter() - started)
