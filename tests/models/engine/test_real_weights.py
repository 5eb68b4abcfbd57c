"""SmolVLM2-256M, downloaded from the hub, on pictures and a clip that come with Gradio."""

import functools
import subprocess
import sys

import pytest
from gradio import media
from PIL import Image

import shardchat
from tests.support.program import SMOLLM, SMOLVLM, run_json

CHEETAH = ["ask", "What animal is this?", "--attach", media.get_image("cheetah1.jpg"), "--max-new-tokens", 12]


@functools.cache
def real_gpus():
    code = "import torch; print(torch.cuda.device_count() if torch.cuda.is_available() else 0)"
    return int(subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout)


def test_the_default_without_a_card_tells_a_cheetah_from_a_tower(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    with shardchat.load(max_new_tokens=8) as model:
        assert model.name == SMOLVLM
        cheetah, tower = (model.ask(CHEETAH[1], media.get_image(name)) for name in ("cheetah1.jpg", "tower.jpg"))
    assert "cheetah" in cheetah.text.lower() and "cheetah" not in tower.text.lower()


@pytest.mark.slow
def test_two_simulated_cards_see_a_cheetah_in_the_words_that_the_cpu_does(rig):
    question, cards = [*CHEETAH, "--model", SMOLVLM, "--max-pixels", 512 * 512, "--dtype", "float32"], rig("2x8GiB")
    on_cpu, on_cards = run_json(*question, "--gpus", "cpu"), run_json(*question, env=cards.env)
    assert "cheetah" in on_cpu["text"].lower() and on_cards["text"] == on_cpu["text"]
    assert [card["peak"] > 1 << 20 for card in cards.reports()[-1]["cards"].values()] == [True, True]


@pytest.mark.slow
def test_a_text_model_on_three_simulated_cards_answers_as_on_the_cpu(rig):
    question = ["ask", "What is the capital of France?", "--model", SMOLLM, "--dtype", "float32", "--max-new-tokens", 9]
    cards = rig("3x8GiB")
    answer = run_json(*question, env=cards.env)["text"]
    assert "Paris" in answer and answer == run_json(*question, "--gpus", "cpu")["text"]
    assert [card["peak"] > 1 << 20 for card in cards.reports()[-1]["cards"].values()] == [True] * 3


@pytest.mark.slow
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


@pytest.mark.slow
def test_the_default_index_model_finds_a_cheetah_in_two_languages_and_doubts_what_is_absent(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    photos = [
        Image.open(media.get_image(name)).convert("RGB").resize((320, 240)) for name in ("tower.jpg", "cheetah1.jpg")
    ]
    frames = [photos[6 <= second < 12] for second in range(18)]
    frames[0].save(video := tmp_path / "photos.gif", save_all=True, append_images=frames[1:], duration=1000)
    with shardchat.load(SMOLVLM, gpus="cpu", data_dir=tmp_path) as model:
        for words in ("a cheetah", "猎豹"):
            assert 5.5 <= model.search(words, video, top=1).results[0].time < 12
        assert [one.confirmed for one in model.search("a cheetah", video, top=2).results] == [True, False]
        assert model.scan(video, find="a banana").matches == []
        assert [5 <= one.start < 7 for one in model.scan(video, find="an animal").matches] == [True]
