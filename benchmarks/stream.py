"""Simulated: a video's first token on four cards, against the longest of its frames, its tower and its prompt alone.

The simulator's clock leaves the host out, so here the frames arrive on that clock, at an even pace. Their time is set
against the prompt's as it is for four minutes of 1080p on four 3090s: 3.3 times for the 7B, and a third for the 72B.
"""

import argparse
import contextlib
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from benchmarks.overlap import clock
from benchmarks.result import Result
from models.conversation import Sender
from models.engine.features import FrameReader
from tests.simulator import Rig
from tests.support import checkpoints, clips
from tests.support.harness import running, user

FRAMES_AGAINST_THE_PROMPT = {"7B": 3.3, "72B": 0.33}


def run(options: argparse.Namespace, folder: Path) -> list[Result]:
    torch.set_num_threads(1)  # the simulator's clock is one thread's CPU time
    model = checkpoints.qwen2(folder / "model", layers=28, width=128, limit=16384, tower_width=64, tower_depth=4)
    clip = clips.clip(folder / "clip.mp4", times=[n / 2 for n in range(160)], size=(336, 196))
    machine, results = Rig(folder / "rig", "4x24GiB").attach(), []
    with running(model, graphs="off", max_batch=1) as engine:

        def seconds(sender: Sender) -> float:
            start = clock(machine)[1]
            engine.ask(user(clip, "Describe the video."), tokens=1, request={"sender": sender})
            return clock(machine)[1] - start

        with frames_arriving(engine.engine, machine, 0):
            tower = seconds(Sender(user="alone", draft="features"))
        prompt = seconds(Sender(user="alone"))
        for name, share in FRAMES_AGAINST_THE_PROMPT.items():
            frames = share * prompt
            with frames_arriving(engine.engine, machine, frames):
                first_token = seconds(Sender(user=name))
            measure = f"First token as for the {name}, simulated; frames {frames:.2f}, tower {tower:.2f}"
            results.append(Result(f"{measure}, prompt {prompt:.2f} (s)", max(frames, prompt), first_token, most=1.25))
    return results


@contextlib.contextmanager
def frames_arriving(engine: Any, machine: Any, seconds: float) -> Iterator[None]:
    """The next video's batches become ready over so many seconds of the simulator's clock."""
    start, is_decoded, collect = clock(machine)[1], vars(FrameReader)["ready"].fget, engine._collect

    def next_arrival() -> float | None:
        for sequence in (one for one in engine.scheduler.running if one.reader):
            while not is_decoded(sequence.reader):
                time.sleep(0.001)
            view = sequence.unencoded[0]
            tokens = sequence.features[view.key].tokens + engine.family.batch_tokens(sequence.reader.peek())
            return float(start + seconds * tokens / view.tokens)
        return None

    def collect_or_wait() -> bool:
        if collect():
            return True
        if (arrival := next_arrival()) is not None:
            machine.host.time = max(machine.host.time, arrival)
        return arrival is not None

    is_ready = property(lambda _: machine.host.time >= (next_arrival() or 0))
    with mock.patch.object(FrameReader, "ready", is_ready), mock.patch.object(engine, "_collect", collect_or_wait):
        yield
