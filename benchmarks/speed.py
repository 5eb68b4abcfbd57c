"""Real weights: the first token of a video question and of its follow-up, and tokens a second."""

import argparse
import os
import time
from pathlib import Path
from typing import Any

import av
import openai
import torch
import transformers
from gradio import media

from benchmarks.result import Result
from benchmarks.timing import Timing, median, server_answer, stock_answer
from models.conversation import Attachment, Message
from models.results import Shown
from tests.support import stock
from tests.support.harness import user
from tests.support.program import Server, asking, part, run_json

FRAMES, TOKENS = 8, 64
QUESTION, FOLLOW_UP = "Describe this video in detail.", "Tell me more about the colours."
Runs = tuple[list[Timing], list[Timing]]  # first questions, and follow-ups


def run(options: argparse.Namespace, folder: Path) -> list[Result]:
    flags = ["--model", options.model, "--gpus", options.gpus, "--max-frames", FRAMES, "--draft", "off"]
    dtype = run_json("plan", *flags)["dtype"]
    if options.gpus not in ("cpu", "all"):
        os.environ.update(CUDA_DEVICE_ORDER="PCI_BUS_ID", CUDA_VISIBLE_DEVICES=options.gpus)
    source = options.video or Path(media.get_video("world.mp4"))
    clips = [unseen_copy(source, folder / f"{n}.mp4", n) for n in range(options.repeats + 1)]
    with Server(folder, *flags) as server:
        ours = _time_server(server.client, [[part(clip, "video")] for clip in clips])
    shown = Shown(**ours[0][0].extras["media"][0])
    base = _time_stock(options, dtype, source, shown)
    first, rate = median(base[0], "first_token"), median(base[0], "tokens_per_second")
    results = [
        Result(f"First token, {FRAMES} frames, {dtype} (s)", first, median(ours[0], "first_token"), most=0.6),
        Result(
            "Tokens a second", rate, median(ours[0], "tokens_per_second"), least=2 if options.gpus == "cpu" else 1.3
        ),
        Result("A follow-up's first token, times sooner", _gain(base), _gain(ours), least=round(20 / _gain(base), 1)),
    ]
    for url in options.url:  # as pictures, which every server takes
        pictures = [_frames(source, shown, folder, n) for n in range(options.repeats + 1)]
        peer = _time_server(openai.OpenAI(base_url=url, api_key=options.api_key), pictures)
        results += [
            Result(f"{url}: first token (s)", first, median(peer[0], "first_token")),
            Result(f"{url}: tokens a second", rate, median(peer[0], "tokens_per_second")),
            Result(f"{url}: a follow-up's first token, times sooner", _gain(base), _gain(peer)),
        ]
    return results


def _gain(runs: Runs) -> float:
    return median(runs[0], "first_token") / median(runs[1], "first_token")


def unseen_copy(source: Path, target: Path, number: int) -> Path:
    """The same frames in a file of other content, which no cache has seen."""
    with av.open(str(source)) as old, av.open(str(target), "w") as new:
        new.metadata["comment"] = str(number)
        stream = new.add_stream_from_template(old.streams.video[0])
        for packet in (packet for packet in old.demux(video=0) if packet.size):
            packet.stream = stream
            new.mux(packet)
    return target


def _frames(source: Path, shown: Shown, folder: Path, number: int) -> list[Any]:
    parts = []
    for picture in stock.pixels(source, shown):
        picture.putpixel((0, 0), (number, int(time.time()) % 256, 0))  # new to the server's caches
        picture.save(folder / "frame.png")
        parts.append(part(folder / "frame.png", mime="image/png"))
    return parts


def _time_server(client: Any, attachments: list[list[Any]]) -> Runs:
    firsts, seconds = [], []
    for parts in attachments:
        firsts.append(server_answer(client, [question := asking(QUESTION, *parts)], TOKENS))
        earlier = [question, {"role": "assistant", "content": firsts[-1].text}]
        seconds.append(server_answer(client, [*earlier, asking(FOLLOW_UP)], 2))
    return firsts[1:], seconds[1:]  # the first round warms up


def _time_stock(options: argparse.Namespace, dtype: str, video: Path, shown: Shown) -> Runs:
    processor = transformers.AutoProcessor.from_pretrained(options.model)
    model = transformers.AutoModelForImageTextToText.from_pretrained(
        options.model,
        dtype=getattr(torch, dtype),
        device_map="cpu" if options.gpus == "cpu" else "auto",
        use_kernels=False,
    )

    def answer(messages: list[Message[Attachment]], tokens: int) -> Timing:
        started = time.perf_counter()
        return stock_answer(
            model, processor, stock.template_inputs(model, processor, messages, [shown]), tokens, started
        )

    firsts, seconds = [], []
    for _ in range(options.repeats + 1):
        firsts.append(answer([question := user(video, QUESTION)], TOKENS))
        seconds.append(answer([question, Message("assistant", (firsts[-1].text,)), user(FOLLOW_UP)], 2))
    return firsts[1:], seconds[1:]
