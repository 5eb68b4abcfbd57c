"""Simulated: what a token costs the host, and how many chats stay cached."""

import argparse
from pathlib import Path
from typing import Any

from benchmarks.result import Result
from tests.simulator import Rig
from tests.support import checkpoints
from tests.support.harness import running, said, user

ANSWER, CHATS, CHAT_TOKENS = 32, 4, 1500
MOST_LAUNCHES = {1: 200, 8: 150}  # a token, by the number of users


def run(options: argparse.Namespace, folder: Path) -> list[Result]:
    model = checkpoints.qwen2(folder / "model", layers=28)
    machine = Rig(folder / "rig", "2x24GiB").attach()
    with running(model, graphs="off") as engine:
        eager = _launches_a_token(engine, machine, 1)
    with running(model, context=2048, max_batch=32) as engine:
        results = [
            Result(
                f"Launches a token, simulated, {users} at once, against one alone without graphs",
                eager,
                _launches_a_token(engine, machine, users),
                most=round(most / eager, 3),
            )
            for users, most in MOST_LAUNCHES.items()
        ]
        questions = [user(f"{number} " + "7" * CHAT_TOKENS) for number in range(CHATS)]
        chats = [(question, said(engine.ask(question, tokens=2)), user("Why?")) for question in questions]
        cached = sum(engine.ask(*chat, tokens=1).cached_tokens >= CHAT_TOKENS for chat in chats)
    return [*results, Result("Chats that stay cached, simulated", CHATS, cached, least=1)]


def _launches_a_token(engine: Any, machine: Any, users: int) -> float:
    """From two runs that differ only in the length of their answers, so that the prompts cancel out."""
    engine.engine.eos_ids, counts = set(), []
    for tokens in (2, 2 + ANSWER):
        engine.engine.inbox.put(engine.engine.prefix_cache.clear)
        before = machine.launches
        engine.ask_together(*(user(f"Question {number}?") for number in range(users)), tokens=tokens)
        counts.append(machine.launches - before)
    return (counts[1] - counts[0]) / (ANSWER * users)
