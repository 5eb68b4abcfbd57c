"""The listed models' plans come from measurements that were made ahead."""

import subprocess
import sys
from pathlib import Path

import pytest

from models.checkpoints.catalogue import MODELS
from models.checkpoints.checkpoint import Checkpoint
from models.hardware.cards import imagined
from models.planning import make_plan, measurements, preview
from models.settings import Settings
from scripts.measure_listed import measurements_of
from tests.support.program import ROOT

QUICK = ["Qwen/Qwen3-VL-30B-A3B-Instruct-FP8", "Qwen/Qwen3.5-4B", "google/gemma-4-26B-A4B-it"]


@pytest.mark.parametrize(
    "model", [one if one in QUICK else pytest.param(one, marks=pytest.mark.slow) for one in MODELS]
)
def test_the_measurements_are_current_and_give_the_models_own_plan(model):
    assert measurements.stored(model) == measurements_of(model), "run `make docs`"
    settings, cards = Settings(model=model), imagined("2x3090,3060")
    assert preview(settings, cards).summary() == make_plan(settings, cards)[1].summary()


def test_a_listed_models_plan_and_the_suggestions_import_no_torch():
    script = """import sys, shardchat
assert shardchat.plan("Qwen/Qwen2-VL-72B-Instruct", "4x3090").fits and shardchat.suggest("2xP40")
assert shardchat.plan("Qwen/Qwen3.6-35B-A3B-FP8", "4060", offload="experts", host_memory="64GiB").host
assert "torch" not in sys.modules"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


def test_a_downloaded_copy_that_differs_from_the_list_is_measured_itself():
    name = "Qwen/Qwen2-VL-7B-Instruct"
    flat = {"model_type": "qwen2_vl", **MODELS[name]["text_config"], "rope_scaling": {"type": "mrope"}}

    def is_listed(config):
        return bool(measurements.measured(Checkpoint(name, config, None, Path("commit"))))

    changes = [{"num_hidden_layers": 2}, {"rope_scaling": {"type": "yarn", "factor": 4}}, {"quantization_config": {}}]
    assert is_listed(flat) and not any(is_listed(flat | change) for change in changes)
