"""python -m benchmarks [NAME ...]. Without a name: every benchmark but `tiles`, which is for tuning."""

import argparse
import importlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.result import CannotRunError

NAMES = (
    "speed",
    "prefetch",
    "drafts",
    "drafter",
    "users",
    "cpu",
    "turns",
    "batch",
    "frames",
    "scan",
    "recorder",
    "month",
    "watch",
    "find",
    "search",
    "lists",
    "decoding",
    "kernels",
    "offload",
    "generic",
    "planning",
    "instructions",
    "divergence",
    "overlap",
    "stream",
    "groups",
    "capacity",
    "length",
    "strain",
    "page",
    "soak",
    "models",
    "offline",
    "gpu",
    "tiles",
)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(NAMES))
    parser.add_argument("--url", action="append", default=[], help="for speed: also time this OpenAI-compatible server")
    parser.add_argument("--api-key", default="none", help="for --url")
    parser.add_argument(
        "--model",
        default="HuggingFaceTB/SmolVLM2-256M-Video-Instruct",
        help="for speed, users, batch, find, search and offline",
    )
    parser.add_argument("--gpus", default="cpu", help="for speed, users, batch, find, search and offline")
    parser.add_argument("--video", type=Path, help="for speed; the default is a clip that comes with Gradio")
    parser.add_argument("--repeats", type=int, default=3, help="for those that report a median")
    parser.add_argument("--clips", type=Path, help="for find and search: a folder with the clips that it names")
    parser.add_argument("--pictures", type=int, default=100, help="for batch")
    parser.add_argument("--llama-cpp", type=Path, help="for cpu: llama.cpp's source folder, with a native build in it")
    options = parser.parse_args()
    if unknown := set(options.names) - set(NAMES):
        parser.error(f"there is no benchmark called {min(unknown)}")
    if len(options.names) != 1:  # a process for each, since simulated cards cannot be switched off again
        flags = [word for word in sys.argv[1:] if word not in NAMES]
        names = options.names or (["speed"] if options.url else [name for name in NAMES if name != "tiles"])
        return max(subprocess.call([sys.executable, "-m", "benchmarks", name, *flags]) for name in names)
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        with tempfile.TemporaryDirectory() as folder:
            results = importlib.import_module(f"benchmarks.{options.names[0]}").run(options, Path(folder))
    except CannotRunError as error:
        print(f"The {options.names[0]} benchmark was NOT RUN: {error}.", file=sys.stderr)
        return 1
    for result in results:
        print(result, flush=True)
    return int(any(not result.met for result in results))


if __name__ == "__main__":
    sys.exit(main())
