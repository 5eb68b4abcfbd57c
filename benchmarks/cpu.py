"""Real weights on the CPU: the kernels beside the plain path, and beside a native build of llama.cpp.

`--llama-cpp` names llama.cpp's source folder, with `llama-bench` built in its `build/bin`.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import torch
from gradio import media
from huggingface_hub import snapshot_download

from benchmarks.result import CannotRunError, Result
from benchmarks.speed import FRAMES, QUESTION, unseen_copy
from benchmarks.timing import median, server_answer
from benchmarks.users import SUBJECTS, TOKENS, USERS, rate
from tests.support.program import Server, asking, part

PRECISIONS = {"bf16": ["--dtype", "bfloat16"], "q8_0": ["--quantize", "8bit"]}  # by llama.cpp's names


def run(options: argparse.Namespace, folder: Path) -> list[Result]:
    flags = ["--model", options.model, "--gpus", "cpu", "--draft", "off", "--max-frames", FRAMES]
    if options.llama_cpp:
        return [_against_llama_cpp(options, folder, flags, precision) for precision in PRECISIONS]
    plain, ours = (_figures(options, folder, [*flags, "--kernels", kernels]) for kernels in ("off", "auto"))
    return [
        Result("Tokens a second, one user, against --kernels off", plain[0], ours[0], least=1),
        Result(f"Tokens a second, {USERS} users, against --kernels off", plain[1], ours[1], least=1),
        Result(f"First token, {FRAMES} frames, against --kernels off (s)", plain[2], ours[2], most=1),
    ]


def _figures(options: argparse.Namespace, folder: Path, flags: list[object]) -> tuple[float, float, float]:
    clip = unseen_copy(options.video or Path(media.get_video("world.mp4")), folder / "clip.mp4", 0)
    with Server(folder, *flags) as server:
        one, many = _one_user(server, options.repeats), rate(server.client, options.model, USERS)
        return one, many, server_answer(server.client, [asking(QUESTION, part(clip, "video"))], 2).first_token


def _one_user(server: Server, repeats: int) -> float:
    questions = [asking(f"Write a long story about {subject}, in rhyme.") for subject in SUBJECTS[: repeats + 1]]
    timings = [server_answer(server.client, [question], TOKENS) for question in questions]
    return median(timings[1:], "tokens_per_second")  # the first warms up


def _against_llama_cpp(options: argparse.Namespace, folder: Path, flags: list[object], precision: str) -> Result:
    """Ours is timed through the API, and llama.cpp with neither a server nor a sampler."""
    bench, converter = options.llama_cpp / "build/bin/llama-bench", options.llama_cpp / "convert_hf_to_gguf.py"
    if not (bench.exists() and converter.exists()):
        raise CannotRunError(f"it needs {bench} and {converter}")
    source = (
        options.model if Path(options.model).is_dir() else snapshot_download(options.model, ignore_patterns="onnx/*")
    )
    converted = folder / f"{precision}.gguf"
    _output(sys.executable, converter, source, "--outtype", precision, "--outfile", converted)
    sizes = "-p", 0, "-n", TOKENS, "-r", options.repeats, "-t", torch.get_num_threads()
    [peer] = json.loads(_output(bench, "-m", converted, *sizes, "-o", "json"))
    with Server(folder, *flags, *PRECISIONS[precision]) as server:
        ours = _one_user(server, options.repeats)
    return Result(f"Tokens a second against llama.cpp's {precision}", peer["avg_ts"], ours, least=0.8)


def _output(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        raise CannotRunError(f"{command[0]} failed: {done.stderr[-300:]}")
    return done.stdout
