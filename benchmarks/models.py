"""Two models on one server with simulated cards: at once, in turns, and through the soak."""

import argparse
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.result import Result
from benchmarks.soak import REQUESTS, Soak
from tests.simulator import Rig
from tests.support import checkpoints
from tests.support.program import EXACT, Server, asking, run_json

TOKENS, ROUNDS, ASKED_BY_EACH = 200, 5, 20


def run(options: argparse.Namespace, folder: Path) -> list[Result]:
    models = [checkpoints.qwen2(folder / "first"), checkpoints.qwen2(folder / "second", layers=4)]
    flags = ["--model", models[0], "--extra-model", models[1], *EXACT]
    names = [model.name for model in models]
    planned = run_json("plan", "--model", models[0], *EXACT, "--cards", "24GiB")["cards"][0]
    room_for_one = int(1.2 * sum(planned[name] for name in ("weights", "kv_cache", "working", "reserve")))
    results = []
    with Server(folder / "apart", *flags, env=Rig(folder / "two", "2x24GiB").env | {"OMP_NUM_THREADS": "1"}) as server:
        results += _at_once(server, names)
    with Server(folder / "turns", *flags, env=Rig(folder / "one", "24GiB", free=f"{room_for_one}B").env) as server:
        results.append(_in_turns(server, names))
    cards = Rig(folder / "four", "4x24GiB")
    with Server(folder / "soak", *flags, "--hang-timeout", 5, env=cards.env) as server:
        sound = Soak(server, cards, [], folder, names).run()
    return [*results, Result("Soak with two models, simulated: requests that ended rightly", REQUESTS, sound, least=1)]


def _at_once(server: Server, names: list[str]) -> list[Result]:
    """The time is the wall's, so each model has one thread, as if it had its card."""

    def speed(name: str) -> float:
        start = time.perf_counter()
        replies = [server.chat(asking("Count."), model=name, max_tokens=TOKENS) for _ in range(ROUNDS)]
        return float(sum(reply.usage.completion_tokens for reply in replies) / (time.perf_counter() - start))

    alone, together = [], []
    with ThreadPoolExecutor(len(names)) as users:
        list(map(speed, names))
        for _ in range(3):
            alone.append([*map(speed, names)])
            together.append([*users.map(speed, names)])
    medians = ([statistics.median(column) for column in zip(*rounds, strict=True)] for rounds in (alone, together))
    return [
        Result(f"Tokens a second of the {name} model, simulated, alone and beside the other", before, after, least=0.9)
        for name, before, after in zip(names, *medians, strict=True)
    ]


def _in_turns(server: Server, names: list[str]) -> Result:
    def keep_asking(name: str) -> None:
        for number in range(ASKED_BY_EACH):
            assert server.chat(asking(f"Question {number}"), model=name, max_tokens=32).model.endswith(name)

    with ThreadPoolExecutor(len(names)) as users:
        list(users.map(keep_asking, names))
    requests, loads = ASKED_BY_EACH * len(names), server.metric("shardchat_model_loads_total")
    return Result("Requests for two models of which one fits, simulated, and loads", requests, loads, most=8 / requests)
