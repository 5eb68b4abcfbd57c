"""Real weights: short answers about a folder of pictures, beside a loop over stock `generate`. Loading is left out."""

import argparse
import os
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from gradio import media
from PIL import Image, ImageOps

import shardchat
from benchmarks.result import Result
from models.results import Shown
from tests.support import stock
from tests.support.harness import user

PROMPT, TOKENS, SIZE = "Describe this picture.", 32, (512, 384)
PHOTOS = ("cheetah1.jpg", "lion.jpg", "tower.jpg")  # they come with Gradio


def run(options: argparse.Namespace, folder: Path) -> list[Result]:
    first, *pictures = (_picture(folder, number) for number in range(options.pictures + 1))
    with shardchat.load(options.model, gpus=options.gpus, max_new_tokens=TOKENS) as model:
        assert model.plan
        dtype = model.plan.dtype
        model.ask(PROMPT, first)  # to warm up
        started = time.perf_counter()
        rows = list(model.batch(pictures, PROMPT, output=folder / "rows.jsonl"))
        ours = time.perf_counter() - started
    theirs, tokens = _time_stock(options, dtype, first, rows)
    return [
        Result(f"Pictures a second, of {len(rows)}, {dtype}", len(rows) / theirs, len(rows) / ours, least=1.5),
        Result("Tokens read and written", tokens, sum(r.prompt_tokens + r.completion_tokens for r in rows), 0.98, 1.02),
    ]


def _picture(folder: Path, number: int) -> Path:
    """Each is another part of a photo, so that no cache has seen it."""
    with Image.open(media.get_image(PHOTOS[number % len(PHOTOS)])) as photo:
        picture = ImageOps.fit(photo.convert("RGB"), SIZE, bleed=number % 200 / 1000)
    picture.save(path := folder / f"{number}.jpg", comment=str(number))
    return path


def _time_stock(options: argparse.Namespace, dtype: str, first: Path, rows: list[shardchat.Row]) -> tuple[float, int]:
    """The seconds and the tokens, with each picture at the size that our own model was shown."""
    if options.gpus not in ("cpu", "all"):
        os.environ.update(CUDA_DEVICE_ORDER="PCI_BUS_ID", CUDA_VISIBLE_DEVICES=options.gpus)
    processor = transformers.AutoProcessor.from_pretrained(options.model)
    model = transformers.AutoModelForImageTextToText.from_pretrained(
        options.model, dtype=getattr(torch, dtype), device_map="cpu" if options.gpus == "cpu" else "auto"
    )

    def answer(path: Path, shown: Any) -> int:
        inputs = stock.template_inputs(model, processor, [user(path, PROMPT)], [Shown(**shown)])
        [ids] = model.generate(**inputs.to(model.device, model.dtype), max_new_tokens=TOKENS, do_sample=False)
        processor.decode(ids[inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        return len(ids)

    answer(first, rows[0].media[0])
    started = time.perf_counter()
    tokens = sum(answer(Path(row.file), row.media[0]) for row in rows)
    return time.perf_counter() - started, tokens
