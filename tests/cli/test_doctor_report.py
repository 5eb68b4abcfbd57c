"""`doctor --report`."""

import getpass
import importlib
import re
import shutil
from pathlib import Path

import pytest

from models.conversation import Progress
from models.errors import UserError
from models.hardware import gpus
from tests.support.program import EXACT, refused, run, run_json

SMALL = [*EXACT, "--context", 128, "--max-batch", 2]


@pytest.fixture
def doctor(checkpoint, tmp_path, monkeypatch):
    """Runs it with the trials in this process. `before` sees each trial first. Gives the exit status and the report."""
    folder = shutil.copytree(checkpoint("qwen2-4"), tmp_path / "Ada Lovelace/adas-model")
    monkeypatch.setattr("models.engine.trials.ANSWER_TOKENS", 4)
    monkeypatch.setattr("models.engine.trials.LARGE_PICTURE", 500)

    def doctor(before=lambda *trial: None):
        def inquire(module, function, *arguments, env, report=None):
            if function == "extension":
                return ""
            before(function, arguments, report)
            return getattr(importlib.import_module(module), function)(*arguments, *filter(None, [report]))

        monkeypatch.setattr(gpus, "inquire", inquire)
        result = run("doctor", "--report", tmp_path / "report.md", "--model", folder, *SMALL, here=True)
        return result.returncode, (tmp_path / "report.md").read_text()

    doctor.folder = folder
    return doctor


def row(report, measure):
    [line] = [line for line in report.splitlines() if line.startswith(f"| {measure} |")]
    return line.split(" | ")[1].rstrip(" |")


def test_it_measures_everything_and_names_nobody(doctor, rig):
    rig("2x24GiB").attach()

    def fail_stock(function, *_):
        if function == "stock":
            raise UserError(f"adas-model is locked: {doctor.folder}/x, /srv/bob/y, {Path.home()}, {getpass.getuser()}.")

    status, report = doctor(fail_stock)
    assert (
        status == 0
        and row(report, "Split against one card") == row(report, "Graphs against eager") == "The same 8 tokens"
    )
    assert re.fullmatch(r"\d+\.\d\dx one card at a time", row(report, "Overlap on a long prompt"))
    assert (
        row(report, "Tokens a second, stock transformers")
        == "Not measured: [model] is locked: [model][path], [path], [path], [name]."
    )
    assert row(report, "8bit") == "Not measured: the kernels do not run" and "Triton is not available" in report
    assert not any(word in report for word in ("Ada", "adas", "/tmp")) and "| GPU 1 | layers" in report


@pytest.mark.slow
def test_it_times_both_paths_in_each_precision(doctor, rig):
    rig("24GiB", triton=True).attach()
    status, report = doctor()
    assert status == 0 and "| GPU 0 | ok |" in report
    for quantize in ("none", "8bit", "4bit"):
        assert re.search(rf"^\| {quantize} \| [\d.]+ \| [\d.]+ \|$", report, re.MULTILINE)


@pytest.mark.slow
def test_it_names_the_remedy_for_a_missing_compiler(doctor, rig, monkeypatch):
    rig("24GiB", triton=True).attach()
    monkeypatch.setenv("CC", "/absent/gcc")
    status, report = doctor()
    assert status == 1 and "no C compiler. Install gcc" in report


@pytest.mark.slow
def test_a_crash_in_capture_and_a_split_that_differs_are_reported(doctor, rig, monkeypatch):
    rig("2x24GiB").attach()

    def crash_in_capture(function, arguments, report):
        if function == "as_planned" and arguments[0].graphs == "auto":
            report(Progress("capture"))
            raise UserError("It crashed.")
        if function == "answers":
            monkeypatch.setattr("models.engine.trials.QUESTION", "Another question?")

    status, report = doctor(crash_in_capture)
    assert "capturing them ended the process" in row(report, "Graphs against eager")
    assert status == 1 and row(report, "Split against one card").startswith("DIFFERENT")


@pytest.mark.slow
def test_from_the_command_line_on_cards_that_are_each_too_small(checkpoint, rig, tmp_path):
    folder = checkpoint("ziya")  # whose language model is a second folder
    flags = ["--model", folder, "--language-model", folder / "language", *SMALL]
    cards = rig("2x24GiB")
    [card] = run_json("plan", *flags, "--cards", "24GiB", "--graphs", "off", "--kernels", "off", here=True)["cards"]
    for gpu in (0, 1):
        cards.leave_free(gpu, card["weights"] + card["kv_cache"] + card["working"] + card["reserve"] - 1)
    result = run("doctor", "--report", tmp_path / "report.md", *flags, "--quantize", "none", env=cards.env)
    report = (tmp_path / "report.md").read_text()
    assert row(report, "Split against the same through the host") == "The same 64 tokens", result.stderr
    assert "ShardChat is" in row(report, "Tokens a second, stock transformers") and str(folder.parent) not in report


def test_a_report_that_cannot_be_made_is_refused_at_once(tmp_path):
    assert "cannot be written" in refused("doctor", "--report", tmp_path / "absent/report.md", here=True)
    assert "--backend" in refused("doctor", "--report", tmp_path / "report.md", "--backend", "vllm", here=True)
