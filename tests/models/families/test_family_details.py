"""What is particular to one family. test_families.py has what they all must do."""

import shutil

import pytest
import torch

from models.checkpoints.catalogue import MODELS
from models.checkpoints.checkpoint import Checkpoint
from models.conversation import Attachment
from models.errors import UserError
from models.families import family_of
from models.hardware.cards import imagined
from models.planning import make_plan
from models.selection import Selection
from models.settings import Settings
from tests.support import clips
from tests.support.checkpoints import changed, edit_config
from tests.support.harness import running, user
from tests.support.program import run_json


@pytest.mark.parametrize(
    ("model", "parameters"),
    [
        ("Qwen/Qwen2-VL-2B-Instruct", 2_208_985_600),
        ("Qwen/Qwen2-VL-72B-Instruct", 73_405_560_320),
        ("Qwen/Qwen2.5-VL-32B-Instruct", 33_452_718_336),
        ("Qwen/Qwen3-VL-2B-Instruct", 2_127_532_032),
        ("Qwen/Qwen3-VL-8B-Instruct", 8_767_123_696),
        ("Qwen/Qwen3-VL-4B-Instruct", 4_437_815_808),
        ("Qwen/Qwen3.8-27B", 27_356_728_560),
        ("google/gemma-4-31B-it", 31_273_086_512),
        ("Salesforce/blip2-opt-2.7b", 3_744_761_856),
        ("Salesforce/blip2-flan-t5-xxl", 12_229_596_672),
        ("Qwen/Qwen1.5-4B-Chat", 3_950_369_280),
    ],
)
def test_the_listed_dimensions_give_the_published_counts(model, parameters):
    skeleton = family_of(Checkpoint(model, MODELS[model], None)).skeleton
    assert sum(weight.numel() for weight in skeleton.parameters()) == parameters


def test_qwen2_5_places_unevenly_recorded_frames_at_their_true_times(checkpoint, tmp_path):
    """As a screen recorder saves: nothing while the screen stands still."""
    clip = clips.clip(tmp_path / "screen.mp4", times=[0, 0.2, 0.4, 0.6, 30, 30.2, 30.4, 30.6])
    with running(checkpoint("qwen2.5"), gpus="cpu") as model:
        reply = model.ask(user(clip, "When?"), tokens=1)
    sequence, rate = model.sequences[0], model.engine.family.vision_config.tokens_per_second
    ticks = sequence.prompt_positions[0, 0, sequence.places[0]].unique()
    assert ((ticks - ticks[0]) / rate).tolist() == pytest.approx(reply.media[0].timestamps[::2], abs=1.01 / rate)


def test_qwen3_is_told_the_times_of_a_part_of_a_clip(checkpoint, files):
    with running(checkpoint("qwen3"), gpus="cpu") as model:
        reply = model.ask(user(Attachment(files["long"], "long", Selection(100, 104)), "When?"), tokens=1, max_frames=4)
    times, prompt = reply.media[0].timestamps, model.engine.family.tokenizer.decode(model.sequences[0].prompt.ids)
    assert times[0] == 100 and all(f"<{sum(pair) / 2:.1f} seconds>" in prompt for pair in (times[:2], times[2:]))


def test_flan_t5_keeps_wo_in_float32_and_the_plan_counts_it(checkpoint, rig):
    rig("2x24GiB").attach()
    with running(checkpoint("blip2-t5"), dtype="float16", quantize="8bit") as model:
        weights = {name: w for name, w in model.runner.model.named_parameters() if name.endswith(".wo.weight")}
    planned = {name: size for part in model.plan.footprint.parts for name, size in part.tensors.items()}
    assert weights and all(w.dtype == torch.float32 and planned[name] == w.nbytes for name, w in weights.items())


@pytest.mark.parametrize(
    ("family", "change", "said"),
    [
        ("blip2-t5", lambda weights: weights.pop("language_model.lm_head.weight"), "lacks language_model.lm_head"),
        ("qwen2", lambda weights: weights.pop("model.layers.3.mlp.up_proj.weight"), "layers.3.mlp.up_proj.weight"),
        ("text-llama", lambda weights: weights.pop("model.norm.weight"), "model.norm.weight"),
        ("ziya", lambda weights: weights.update(queries=weights.pop("query_tokens")), "query_tokens"),
        ("ziya", lambda weights: weights.update({"adapter.weight": torch.ones(2)}), "no place for: adapter.weight"),
    ],
)
def test_weights_that_differ_are_refused_by_name(family, change, said, checkpoint, tmp_path):
    with pytest.raises(UserError, match=said):
        running(changed(checkpoint(family), tmp_path / "changed", change), gpus="cpu")


def test_ziya_without_its_language_model_is_refused(checkpoint):
    with pytest.raises(UserError, match="Name its LLaMA with --language-model"):
        running(checkpoint("ziya"), gpus="cpu", language_model=None)


@pytest.mark.slow
def test_ziya_in_8_bit_answers_on_four_cards_as_on_one_from_the_command_line(checkpoint, files, rig):
    folder = checkpoint("ziya")
    question = ["ask", "这是什么？", "--attach", files["photo"], "--model", folder, "--max-new-tokens", 6]
    question += ["--language-model", folder / "language", "--quantize", "8bit"]
    one, four = (run_json(*question, env=rig(cards).env) for cards in ("24GiB", "4x24GiB"))
    assert one["text"] == four["text"] and four["completion_tokens"] == 6
    assert not any("without CUDA graphs" in note for note in four["notes"])


def test_a_language_model_that_does_not_belong_is_refused(checkpoint, tmp_path):
    other = shutil.copytree(checkpoint("text-llama"), tmp_path / "wider")
    edit_config(other, lambda config: config.update(hidden_size=128))
    for model, said in (("ziya", "hidden_size is 64, and wider has 128"), ("blip2", "has its own language model")):
        with pytest.raises(UserError, match=said):
            make_plan(Settings(model=str(checkpoint(model)), language_model=str(other)), imagined("8GiB"))
