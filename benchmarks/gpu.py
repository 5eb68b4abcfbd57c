"""On real cards: Qwen2-VL-7B's dimensions with random weights. The plan against the peak, and speed against stock."""

import argparse
import gc
import os
import statistics
import time
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from qwen_vl_utils import process_vision_info

from benchmarks.frames import four_minutes
from benchmarks.result import CannotRunError, Result
from benchmarks.timing import Timing, median, stock_answer
from models.engine.drafts.length import Speculation
from models.engine.drafts.lookup import IN_A_PREDICTION, PREDICTION, TextLookup
from models.engine.trials import most_tokens_per_second
from models.hardware.allocator import release_cached_memory
from models.hardware.gpus import allocator_environment
from models.results import Shown
from tests.support import checkpoints, clips, stock
from tests.support.harness import running, user

TOKENS, USERS = 128, (8, 32)
BUILDING_BYTES = 20 << 30  # the weights, and room to draw them


def run(options: argparse.Namespace, folder: Path) -> list[Result]:
    os.environ.update(allocator_environment())  # as in the worker
    if not torch.cuda.is_available():
        raise CannotRunError("it needs a real GPU")
    print("Cards:", ", ".join(torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())))
    print("torch", torch.__version__)
    builder = "cuda" if torch.cuda.mem_get_info()[0] > BUILDING_BYTES else "cpu"
    model = checkpoints.full_size_random_qwen(folder / "model", "7B", builder)
    gc.collect()
    release_cached_memory()
    torch.cuda.reset_peak_memory_stats()
    videos = [
        clips.clip(folder / f"{n}.mp4", 24, (640, 360), options={"crf": str(20 + n)})
        for n in range(options.repeats + 1)
    ]
    ours, long_video = [], four_minutes(folder)
    with running(model, dtype="auto", reserve="512MiB", quantize="none", max_batch=32) as engine:
        engine.engine.eos_ids = set()
        for video in videos:
            started = time.monotonic()
            reply = engine.result(number := engine.submit(user(video, "Describe the video."), tokens=TOKENS))
            ours.append(Timing(engine.sequences[number].first_token_at - started, reply.tokens_per_second, "", {}))
        started = time.monotonic()
        long_reply = engine.result(number := engine.submit(user(long_video, "Describe the video."), tokens=1))
        long_wait = engine.sequences[number].first_token_at - started
        for seed in range(len(engine.plan.shares)):  # one for each copy of the tower
            engine.engine.inbox.put(engine.engine.prefix_cache.clear)  # the plan has one context, and no spare caches
            engine.ask(user(clips.photo(folder / f"{seed}.png", seed, size=(3000, 3000)), "?"), tokens=1)
        engine.engine.inbox.put(engine.engine.prefix_cache.clear)
        engine.ask(user("7" * (engine.plan.shape.context - 16)), tokens=2)
        peaks = [torch.cuda.max_memory_allocated(index) / 2**20 for index in range(len(engine.plan.shares))]
        short = statistics.median(engine.ask(user("Go on."), tokens=TOKENS).tokens_per_second for _ in videos[1:])
        together = {users: statistics.median(_rate(engine, users) for _ in videos[1:]) for users in (1, *USERS)}
        most = most_tokens_per_second(engine.runner.loaded)
        estimate = engine.plan.tokens_per_second
        dtype, shares = getattr(torch, engine.plan.dtype), engine.plan.shares
    results = [
        Result(f"GPU {index}: the plan against the peak (MiB)", peak, share.planned / 2**20, least=1, most=1.25)
        for index, (share, peak) in enumerate(zip(shares, peaks, strict=True))
    ]
    results.append(Result("Tokens a second, against what the memory bandwidth allows", most, short, least=0.72))
    for users in USERS:
        least = 18 if users == 32 else None
        results.append(Result(f"Tokens a second, {users} users against one", together[1], together[users], least=least))
    results.append(Result("The plan's estimate, against the measured speed", short, estimate, least=0.85, most=1.15))
    del engine
    results.append(Result("The same, against the goal for tuning", most, short, least=0.8))
    results.append(Result("Tokens a second, against the plain path", _speed(model, kernels="off")[0], short))
    results.append(Result("Tokens a second with a right prediction, against none", *_predicted(model), least=3))
    for quantize, gain in (("8bit", 1.4), ("4bit", 1.6)):
        rate, estimate = _speed(model, quantize=quantize)
        results.append(Result(f"The estimate in {quantize}, against that", rate, estimate, least=0.85, most=1.15))
        results.append(Result(f"Tokens a second, {quantize} against 16 bits", short, rate, least=gain))
    gc.collect()
    release_cached_memory()

    processor = transformers.AutoProcessor.from_pretrained(model)
    spread = transformers.AutoModelForImageTextToText.from_pretrained(
        model, device_map="auto", dtype=dtype, use_kernels=False
    )
    base = []
    for video in videos:
        started = time.perf_counter()
        inputs = stock.template_inputs(spread, processor, [user(video, "Describe the video.")], reply.media)
        base.append(stock_answer(spread, processor, inputs, TOKENS, started))
    stock_wait = _as_qwen_does(spread, processor, long_video, long_reply.media[0])
    return [
        *results,
        Result("First token, four minutes of 1080p, against qwen-vl-utils (s)", stock_wait, long_wait, most=0.5),
        Result("Tokens a second, against torch.compile with a static cache", _compiled_speed(spread, processor), short),
        Result("First token, 48 frames (s)", median(base[1:], "first_token"), median(ours[1:], "first_token"), most=1),
        Result(
            "Tokens a second", median(base[1:], "tokens_per_second"), median(ours[1:], "tokens_per_second"), least=2
        ),
    ]


def _speed(model: Path, **options: str) -> tuple[float, float]:
    """One user's tokens a second after a short question, and the plan's estimate, with a model that is loaded anew."""
    gc.collect()
    release_cached_memory()
    with running(
        model, **{"dtype": "auto", "reserve": "512MiB", "quantize": "none", "max_batch": 32} | options
    ) as engine:
        engine.engine.eos_ids = set()
        rates = [engine.ask(user("Go on."), tokens=TOKENS).tokens_per_second for _ in range(3)]
        return statistics.median(rates), engine.plan.tokens_per_second


def _predicted(model: Path) -> tuple[float, float]:
    """The tokens a second without drafts and with a right prediction, given as ids since they spell nothing."""
    gc.collect()
    release_cached_memory()
    with running(model, dtype="auto", reserve="512MiB", quantize="none", draft="auto") as engine:
        engine.engine.eos_ids, drafting = set(), engine.engine.drafting
        with mock.patch.object(engine.engine, "drafting", None):
            plain = engine.ask(user("Go on."), tokens=TOKENS)

        def knowing(sequence: Any) -> Speculation:
            lookup = TextLookup(plain.ids, sequence.num_tokens, PREDICTION, IN_A_PREDICTION)
            return Speculation([lookup], drafting.costs)

        with mock.patch.object(drafting, "for_sequence", knowing):
            return plain.tokens_per_second, engine.ask(user("Go on."), tokens=TOKENS).tokens_per_second


def _as_qwen_does(spread: Any, processor: Any, video: Path, shown: Shown) -> float:
    """The seconds to the first token, for the same number and size of frames, read by qwen-vl-utils."""
    sizes = {"nframes": len(shown.timestamps), "resized_width": shown.width, "resized_height": shown.height}
    content = [{"type": "video", "video": str(video), **sizes}, {"type": "text", "text": "Describe the video."}]
    messages, started = [{"role": "user", "content": content}], time.perf_counter()
    text = processor.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    videos = process_vision_info(messages)[1]
    inputs = processor(text=[text], videos=videos, do_resize=False, do_sample_frames=False, return_tensors="pt")
    return stock_answer(spread, processor, inputs, 2, started).first_token


def _compiled_speed(spread: Any, processor: Any) -> float:
    """With a static cache, stock `generate` compiles its decode step. The first two answers pay for that."""
    spread.generation_config.cache_implementation = "static"
    inputs = stock.template_inputs(spread, processor, [user("Go on.")], [])
    timings = [stock_answer(spread, processor, inputs, TOKENS, time.perf_counter()) for _ in range(5)]
    return median(timings[2:], "tokens_per_second")


def _rate(engine: Any, users: int) -> float:
    """All the answers' tokens, over the time from asking until the last answer is complete."""
    started = time.perf_counter()
    numbers = [engine.submit(user(f"{number}. Go on."), tokens=TOKENS) for number in range(users)]
    return sum(engine.result(number).completion_tokens for number in numbers) / (time.perf_counter() - started)
