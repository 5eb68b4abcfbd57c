"""Fair turns: a short question behind another user's 39 long requests, and what taking turns costs."""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.result import Result
from tests.support import checkpoints
from tests.support.program import EXACT, Server, asking, until

LONG, TOKENS, BATCH = 39, 400, 8
KEYS = ("one", "two", "three", "four")


def run(options: argparse.Namespace, folder: Path) -> list[Result]:
    keys = [word for key in KEYS for word in ("--api-key", key)]
    flags = ["--model", checkpoints.qwen2(folder / "model", layers=2), "--gpus", "cpu", *EXACT, *keys]
    with Server(folder / "one", *flags, "--max-batch", 1, "--max-queue", LONG) as server:
        results = [_overtaking(server, 1, "--max-batch 1")]
    with Server(folder / "batch", *flags, "--max-batch", BATCH) as server:
        results.append(_overtaking(server, BATCH, f"--max-batch {BATCH}"))
        alone, in_turn = _rate(server, KEYS[:1]), _rate(server, KEYS)
        results.append(Result(f"Tokens a second, {len(KEYS)} users in turn against one", alone, in_turn, least=0.9))
        with Server(folder / "front", "--backend", server.url, "--backend-key", KEYS[0], *keys) as front:
            results.append(_overtaking(front, BATCH, "another server whose batch is not known"))
    return results


def _ask(client: Any, text: str, tokens: int) -> tuple[float, int]:
    """When the answer was complete, and its tokens."""
    answer = client.chat.completions.create(model="any", messages=[asking(text)], max_tokens=tokens)
    return time.perf_counter(), answer.usage.completion_tokens


def _overtaking(server: Server, running: int, case: str) -> Result:
    busy, other = server.openai(KEYS[0]), server.openai(KEYS[1])
    server.http.headers["authorization"] = f"Bearer {KEYS[0]}"
    _ask(other, "Say hi", 1)  # to warm up
    with ThreadPoolExecutor(LONG) as pool:
        long = [pool.submit(_ask, busy, f"Tell story {number}.", TOKENS) for number in range(LONG)]
        until(lambda: server.health()["requests"] + sum(one.done() for one in long) >= LONG)
        asked_at, (answered_at, _) = time.perf_counter(), _ask(other, "Say hi", 2)
    first = sum(asked_at < one.result()[0] < answered_at for one in long)
    measure = f"Long requests that finish before a short one, against those running and one more ({case})"
    return Result(measure, running + 1, first, most=1)


def _rate(server: Server, keys: tuple[str, ...]) -> float:
    clients, started = [server.openai(key) for key in keys], time.perf_counter()
    with ThreadPoolExecutor(LONG) as pool:
        answers = pool.map(lambda n: _ask(clients[n % len(clients)], f"Tell story {n}.", TOKENS), range(LONG))
        return sum(tokens for _, tokens in answers) / (time.perf_counter() - started)
