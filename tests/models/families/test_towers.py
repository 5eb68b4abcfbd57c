"""The vision tower: its windows, its warming up, and float16."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import clips
from tests.support.harness import running, user


def test_launches_do_not_grow_with_the_number_of_windows(checkpoint, rig, tmp_path):
    machine, launches = rig("24GiB").attach(), []
    with running(checkpoint("qwen2.5")) as model:
        for side in (84, 196):  # 4 and 16 windows, of the same sizes
            model.engine.inbox.put(model.engine.prefix_cache.clear)
            before = machine.launches
            model.ask(user(clips.photo(tmp_path / f"{side}.png", size=(side, side)), "?"), tokens=1)
            launches.append(machine.launches - before)
    assert launches[1] == launches[0]


def test_every_tower_and_layer_has_run_before_the_first_request(checkpoint, rig):
    rig("3x24GiB").attach()
    ran = set()
    with torch.nn.modules.module.register_module_forward_hook(lambda module, *_: ran.add(module)):
        model = running(checkpoint("qwen3")).thing
    model.close()
    towers = [tower.modules["model.visual"] for tower in model.runner.encoder.towers]
    assert len(towers) == 3 and {*towers, model.runner.model.lm_head} <= ran


def test_each_module_runs_with_its_own_card_current(checkpoint, files, rig):
    rig("3x24GiB").attach()
    wrong = []

    def check(module, *_):
        if isinstance(module, torch.nn.Linear) and module.weight.device.index != torch.cuda.current_device():
            wrong.append(module)

    with torch.nn.modules.module.register_module_forward_hook(check):
        for family in ("qwen2-tied", "blip2-t5"):
            with running(checkpoint(family), graphs="off") as model:
                assert model.ask(user(files["clip"], "?"), tokens=2).completion_tokens == 2
        rig("3x24GiB", free="1GiB,1GiB").attach()
        with running(checkpoint("qwen2-4"), placement="single") as model:
            model.ask(user(files["photo"], "?"), tokens=2)
    assert not wrong and set(model.plan.assignment.values()) == {2}


@pytest.mark.parametrize(
    ("family", "weight"),
    [
        ("qwen2", "blocks.1.mlp.fc2.weight"),
        pytest.param("qwen2.5", "blocks.1.mlp.down_proj.weight", marks=pytest.mark.slow),
        pytest.param("smolvlm", "encoder.layers.1.mlp.fc2.weight", marks=pytest.mark.slow),
        pytest.param("blip2", "encoder.layers.1.mlp.fc2.weight", marks=pytest.mark.slow),
    ],
)
def test_a_tower_that_overflows_in_float16_runs_again_in_float32(family, weight, checkpoint, files, rig, tmp_path):
    folder = shutil.copytree(checkpoint(family), tmp_path / "large")
    weights = load_file(folder / "model.safetensors")
    [name] = [name for name in weights if name.endswith(weight)]
    weights[name] *= 60_000 / weights[name].abs().max()  # the weights fit in float16, and what they make does not
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    machine, features = rig("2x24GiB", capability=(7, 0)).attach(), {}
    for dtype in ("float32", "auto"):
        with running(folder, dtype=dtype) as model:
            reply = model.ask(user(files["clip"], "What happens?"), tokens=2)
            [view] = model.sequences[0].prompt.views
            features[dtype] = torch.cat(
                [
                    piece.on_host()
                    for piece in model.engine.feature_cache.get(model.sequences[0].feature_key(view)).pieces
                ]
            )
    assert torch.allclose(features["auto"], features["float32"], atol=0.02 * float(features["float32"].abs().max()))
    assert any("run again in float32" in note for note in reply.notes) and machine.races == 0
    assert {w.dtype for name, w in model.runner.model.named_parameters() if name.endswith(weight)} == {torch.float16}
