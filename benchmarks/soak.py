"""Simulated: 500 mixed requests from 8 clients, with cancellations, bad files, lost memory and faults."""

import argparse
import itertools
import random
import re
import threading
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import openai

from benchmarks.length import host_memory
from benchmarks.result import Result
from models.media.loader import IDLE_SECONDS
from tests.simulator import Rig
from tests.support import checkpoints, clips
from tests.support.program import EXACT, Server, asking, part, run_json, until

REQUESTS, CLIENTS, FAULTS, LONGEST_SECONDS = 500, 8, 10, 1800
CLEAR = re.compile(r"GPU \d ran out of memory|The model stopped|The model did not load|does not fit|needs .* is free")


class Soak:
    def __init__(
        self, server: Server, cards: Rig, planned: list[dict[str, int]], folder: Path, models: Sequence[str] = ("any",)
    ) -> None:
        self.planned, self.models = planned, models
        self.server, self.cards, self.outcomes = server, cards, Counter[str]()
        self.folder, self.seeds = folder, itertools.count(100)
        self.deadline, self.lock = time.monotonic() + LONGEST_SECONDS, threading.Lock()
        self.good = [[asking(f"Question {n}. " * (1 + 9 * n))] for n in range(4)]
        self.good += [
            [asking("What is this?", part(clips.photo(folder / "a.png", n, (84 + 56 * n, 84))))] for n in range(4)
        ]
        self.good += [
            [asking("What happens?", part(clips.clip(folder / "a.mp4", 3 + 4 * n), "video"))] for n in range(3)
        ]
        self.good += [[*q, {"role": "assistant", "content": server.text(*q)}, asking("Why?")] for q in self.good[3:]]
        self.expected = {model: [server.text(*messages, model=model) for messages in self.good] for model in models}
        (folder / "junk").write_bytes(b"junk" * 500)
        self.bad = [("cannot be used", asking("?", part(folder / "junk"))), ("tokens long", asking("7" * 5000))]

    def request(self, number: int) -> None:
        dice = random.Random(number)
        try:
            outcome = self._ask(dice) if time.monotonic() < self.deadline else "WRONG: out of time"
        except openai.APIError as error:
            outcome = "clear error" if CLEAR.search(error.message) else f"WRONG: {error.message}"
            time.sleep(0.5)  # as a client backs off; else a moment without memory would use up dozens of requests
        with self.lock:
            self.outcomes[outcome] += 1

    def _ask(self, dice: random.Random) -> str:
        kind, choice = dice.random(), dice.randrange(len(self.good))
        model = dice.choice(self.models)
        if kind < 0.1:
            said, message = dice.choice(self.bad)
            try:
                self.server.chat(message, model=model)
            except openai.BadRequestError as error:
                return "refused" if said in error.message else f"WRONG: {error.message}"
            return "WRONG: a bad request was answered"
        tokens = 500 if kind < 0.25 else 8
        with self.server.chat(*self.good[choice], model=model, stream=True, max_tokens=tokens) as stream:
            if kind < 0.25:
                next(stream)
                return "cancelled"
            chunks: list[Any] = list(stream)
        if "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == self.expected[model][choice]:
            return "right answer"
        return "answered with less" if "with less" in " ".join(chunks[-1].notes) else "WRONG: another answer"

    def _after(self, requests: int) -> None:
        until(lambda: self.outcomes.total() >= requests, LONGEST_SECONDS)

    def make_trouble(self) -> None:
        stretch = REQUESTS // (FAULTS + 1)
        for number in range(FAULTS):
            self._after(number * stretch + stretch // 2)
            self.cards.leave_free(number % 4, 1)
            self._after(self.outcomes.total() + 3)
            self.cards.leave_free(number % 4, 24 << 30)
            self._after((number + 1) * stretch)
            until(lambda: self.server.metric("shardchat_model_ready") == len(self.models), 240)
            workers, restarts = self.server.children("models.engine.worker"), self._restarts()
            worker = workers[number % len(workers)]
            (self.cards.fault, worker.kill, worker.suspend)[number % 3]()
            until(lambda count=restarts: self._restarts() > count)

    def _restarts(self) -> float:
        return float(self.server.metric("shardchat_restarts_total"))

    def run(self) -> int:
        """Gives the number of requests that ended rightly."""
        with ThreadPoolExecutor(CLIENTS) as clients:
            requests = clients.map(self.request, range(REQUESTS))
            self.make_trouble()
            list(requests)
        until(lambda: not self.server.metric("shardchat_open_requests"))
        print("Soak outcomes:", dict(self.outcomes))
        return sum(count for outcome, count in self.outcomes.items() if not outcome.startswith("WRONG"))

    def fresh(self) -> list[Any]:
        """Questions about pictures that no cache has seen."""
        seeds = [next(self.seeds) for _ in range(2 * CLIENTS)]
        return [[asking("?", part(clips.photo(self.folder / "a.png", seed)))] for seed in seeds] + self.good

    def levels(self) -> tuple[float, float]:
        """After like requests each time. With no memory spare, the last pushes every other out of the KV cache."""
        with ThreadPoolExecutor(CLIENTS) as clients:  # together, so that the pool of decoders is full both times
            list(clients.map(lambda messages: self.server.chat(*messages), self.fresh()))
        for card in self.planned:
            self.cards.leave_free(card["gpu"], card["weights"] + card["kv_cache"] + card["working"])
        self.server.chat(asking("7" * 4070))
        time.sleep(IDLE_SECONDS + 1)  # until the spare decoders have ended
        for card in self.planned:
            self.cards.leave_free(card["gpu"], 24 << 30)
        used = sum(card["used"] for card in self.cards.reports()[-1]["cards"].values())
        return used / 2**20, host_memory(self.server.process.pid)


def run(options: argparse.Namespace, folder: Path) -> list[Result]:
    cards, model = Rig(folder / "rig", "4x24GiB"), checkpoints.qwen2(folder / "model")
    with Server(folder, "--model", model, *EXACT, "--hang-timeout", 5, env=cards.env) as server:
        soak = Soak(server, cards, run_json("plan", "--model", model, *EXACT, "--cards", "4x24GiB")["cards"], folder)
        before = soak.levels()
        sound = soak.run()
        after, restarts = soak.levels(), server.health()["restarts"]
    reports = cards.reports()
    careful = sum(not report["early_unmaps"] for report in reports)
    return [
        Result("Soak, simulated: requests that ended rightly", REQUESTS, sound, least=1),
        Result("Soak, simulated: processes, and those with no early unmap", len(reports), careful, least=1),
        Result("Soak, simulated: faults, and recoveries", FAULTS, restarts, least=1, most=1),
        Result("Soak, simulated: memory on the cards, before and after (MiB)", before[0], after[0], most=1.01),
        Result("Soak: host memory, before and after (MiB)", before[1], after[1], most=1.1),
    ]
