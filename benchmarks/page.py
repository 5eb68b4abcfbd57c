"""What a tab costs the server as its owner's history grows: in the number of conversations, and in one's length."""

import argparse
import statistics
import time
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks.result import Result
from tests.support.scripted import InProcess, Script
from tests.support.tab import Tab
from webapp.page import markdown
from webapp.store.conversation import Entry
from webapp.store.history import History

FEW, MANY = (20, 2), (2000, 260)  # conversations, and the turns of the one on show
LOOKS = 200
ANSWER = "Turn {} has **bold** words, `code`, and a list:\n\n" + "- one thing among several\n" * 20


def run(options: argparse.Namespace, folder: Path) -> list[Result]:
    with InProcess(folder / "data", Script()) as server, Tab(server, "a") as small, Tab(server, "b") as large:
        for tab, browser, sizes in ((small, "a", FEW), (large, "b", MANY)):
            tab.conversation = _fill(server.state.saved.history, browser, *sizes)
        looks = [(tab, _as_had(tab.look())) for tab in (small, large)]
        seconds = [[_seconds(tab, had) for tab, had in looks] for _ in range(LOOKS)]
        idle = [len(tab.post("look", **had).content) for tab, had in looks]
        with mock.patch.object(markdown._parser, "render", wraps=markdown._parser.render) as render:
            large.act("rename", text="Another title")
            large.post("look", **looks[1][1])
        small.act("rename", text="Another title")
        changed = [len(str(tab.post("look", **had).json()["entries"])) for tab, had in looks]
    few, many = (statistics.median(times) for times in zip(*seconds, strict=True))
    sizes_said = f"{MANY[0]:,} conversations and {MANY[1]} turns against {FEW[0]} and {FEW[1]}"
    return [
        Result(f"An idle look's time, at {sizes_said} (s)", few, many, most=1.2),
        Result("An idle look's bytes, likewise", idle[0], idle[1], most=1.05),
        Result("The bytes of messages sent after a change, likewise", changed[0], changed[1], most=1.05),
        Result(
            "Answers whose Markdown is rendered again after a change, against all",
            MANY[1],
            render.call_count,
            most=0.01,
        ),
    ]


def _fill(history: History, browser: str, conversations: int, turns: int) -> str:
    """Returns the id of the latest, which is the long one."""
    for number in range(conversations):
        with history.change(f"browser:{browser * 32}", f"{browser}{number:031x}", is_new=True) as stored:
            for turn in range(turns if number == conversations - 1 else 1):
                stored.add(Entry(parent=stored.head, role="user", text=f"Question {number:04} of a long year"))
                stored.add(Entry(parent=stored.head, role="assistant", text=ANSWER.format(turn)))
    return stored.id


def _as_had(seen: dict[str, Any]) -> dict[str, Any]:
    return {"updated": seen["updated"], "prefix": seen["prefix"], "titles": {"version": seen["titles"]["version"]}}


def _seconds(tab: Tab, had: dict[str, Any]) -> float:
    started = time.perf_counter()
    tab.post("look", **had)
    return time.perf_counter() - started
