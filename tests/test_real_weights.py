"""SmolVLM2-256M, downloaded from the hub, on pictures and a clip that come with Gradio."""

import functools
import subprocess
import sys

import pytest
from gradio import media

from tests.program import SMOLLM, SMOLVLM, refused, run_json

CHEETAH = ["ask", "What animal is this?", "--attach", media.get_image("cheetah1.jpg"), "--max-new-tokens", 12]


@functools.cache
def real_gpus():
    code = "import torch; print(torch.cuda.device_count() if torch.cuda.is_available() else 0)"
    return int(subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout)


def test_the_default_on_a_cpu_and_two_simulated_cards_both_see_a_cheetah(rig):
    on_cpu = run_json(*CHEETAH, "--gpus", "cpu")
    on_cards = run_json(
        *CHEETAH, "--model", SMOLVLM, "--max-pixels", 512 * 512, "--dtype", "float32", env=rig("2x8GiB").env
    )
    assert "cheetah" in on_cpu["text"].lower() and "cheetah" in on_cards["text"].lower()
    assert on_cpu["media"] == on_cards["media"] and on_cpu["media"][0]["tokens"] == 64


def test_a_text_model_on_three_simulated_cards_answers_as_on_the_cpu_and_refuses_a_picture(rig):
    question = ["ask", "What is the capital of France?", "--model", SMOLLM, "--dtype", "float32", "--max-new-tokens", 9]
    cards = rig("3x8GiB")
    answer = run_json(*question, env=cards.env)["text"]
    assert "Paris" in answer and answer == run_json(*question, "--gpus", "cpu")["text"]
    assert len(cards.reports()[-1]["cards"]) == 3
    assert "'cheetah1.jpg' cannot be used" in refused(*question, "--gpus", "cpu", *CHEETAH[2:4])


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options", [[], ["--quantize", "8bit"], ["--quantize", "4bit"], ["--transfer", "host"]], ids=str
)
def test_all_the_real_cards_answer_as_one_does(options):
    if not real_gpus():
        pytest.skip("there is no GPU")
    one, every = (
        run_json(*CHEETAH, "--model", SMOLVLM, "--placement", way, *options) for way in ("single", "balanced")
    )
    assert "cheetah" in one["text"].lower() and every["text"] == one["text"]
