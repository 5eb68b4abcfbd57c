"""The CPU time of `plan` for a listed model, against the same model measured from its config."""

import argparse
import json
import resource
import subprocess
import sys
from pathlib import Path

from benchmarks.result import Result
from models.checkpoints.catalogue import MODELS
from tests.support.program import ROOT

MODEL, MOST_SECONDS = "Qwen/Qwen3.8-27B", 2


def run(options: argparse.Namespace, folder: Path) -> list[Result]:
    (folder / "config.json").write_text(json.dumps(MODELS[MODEL]))
    measured = _cpu_seconds("--model", str(folder))
    return [
        Result(
            "CPU seconds for a listed model's plan",
            measured,
            _cpu_seconds("--model", MODEL),
            most=MOST_SECONDS / measured,
        ),
        Result("CPU seconds for the suggestions", measured, _cpu_seconds("--suggest")),
    ]


def _cpu_seconds(*flags: str) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run(
        [sys.executable, "app.py", "plan", "--cards", "4x3090", *flags], cwd=ROOT, check=True, capture_output=True
    )
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
