"""Real weights, through the page's routes: what reading ahead saves its user, and what it costs another."""

import argparse
import statistics
import time
from pathlib import Path
from typing import Any

from gradio import media

from benchmarks.result import Result
from benchmarks.speed import FRAMES, QUESTION, unseen_copy
from benchmarks.timing import server_answer
from tests.support.program import Server, asking, part, run_json, until
from tests.support.tab import Tab

TOKENS = 96
OTHERS_QUESTION = "Write a long story about a lighthouse keeper, number {number}."


def run(options: argparse.Namespace, folder: Path) -> list[Result]:
    source = options.video or Path(media.get_video("world.mp4"))
    flags = ["--model", options.model, "--gpus", options.gpus, "--max-frames", FRAMES]
    without, ahead, alone, beside = (list[float]() for _ in range(4))
    with Server(folder, *flags) as server, Tab(server) as tab:

        def others_speed(number: int) -> float:
            question = asking(OTHERS_QUESTION.format(number=number))
            return server_answer(server.client, [question], TOKENS).tokens_per_second

        others_speed(0)
        for number in range(1, 2 * options.repeats, 2):
            first, second = (tab.upload(unseen_copy(source, folder / "clip.mp4", number + n)) for n in (0, 1))
            without.append(_first_token(tab, first, ""))
            alone.append(others_speed(number))
            key = f"box {number}"
            _wait_for(tab, second, key, "Encoding")
            beside.append(others_speed(number + 1))
            _wait_for(tab, second, key, "Ready")
            ahead.append(_first_token(tab, second, key))
        clip = unseen_copy(source, folder / "clip.mp4", 0)
        by_api = server_answer(server.client, [asking(QUESTION, part(clip, "video"))], 2).first_token
    by_ask = run_json("ask", QUESTION, "--attach", clip, "--max-new-tokens", 2, *flags)["first_token_seconds"]
    median = statistics.median
    return [
        Result("The first token through the API, against the page with no prefetch (s)", median(without), by_api),
        Result("The first token of `ask` once it has loaded, against the same (s)", median(without), by_ask),
        Result("From Send to the first token, once the box says Ready (s)", median(without), median(ahead), most=0.1),
        Result("Another user's tokens a second during a prefetch", median(alone), median(beside), least=0.9),
    ]


def _wait_for(tab: Tab, file: dict[str, Any], key: str, status: str) -> None:
    tab.conversation = ""
    while status not in tab.post("prefetch", box_key=key, files=[file]).json()["html"]:
        time.sleep(0.2)


def _first_token(tab: Tab, file: dict[str, Any], key: str) -> float:
    """The seconds until a tab that looks as often as the page's does has some of the answer, in a new conversation."""
    tab.conversation = ""
    tab.post("box", files=[file])
    start = time.perf_counter()
    tab.act("send", text=QUESTION, files=[file], box_key=key, generation={"max_new_tokens": 16})
    while (writing := tab.look().get("writing")) and not (writing["tail"] or writing["blocks"]):
        time.sleep(0.1)
    seconds = time.perf_counter() - start
    until(lambda: "writing" not in tab.look())
    return seconds
