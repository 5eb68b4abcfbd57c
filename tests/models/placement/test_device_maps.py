"""Manual maps: read as people save them, corrected aloud, refused by name, and run."""

import json
import textwrap

import pytest

from cli import flags
from models.errors import UserError
from models.hardware.cards import imagined
from models.placement.map_text import read_map
from models.planning import make_plan
from models.settings import Settings
from tests.support import stock
from tests.support.harness import running, said, user

OLD = {"visual": 1, "model.embed_tokens": 1, **{f"model.layers.{n}": 0 for n in range(8)}}
OLD |= {"model.norm": 0, "model.rotary_emb": 0, "lm_head": 0}
SMALL = {"visual": 1, "lm_head": 0}


def plan(folder, device_map):
    settings = Settings(model=str(folder), placement="manual", device_map=json.dumps(device_map))
    return make_plan(settings, imagined("2x24GiB"))[1]


@pytest.mark.parametrize(
    "data",
    [
        b'{"visual": 1, "lm_head": 0}',
        '{\r\n "visual": 1,\r\n "lm_head": 0\r\n}\r\n'.encode("utf-8-sig"),
        '{"visual": 1, "lm_head": 0}\r\n'.encode("utf-16"),
        b"    device_map = {\n        'visual': 'cuda:1',  # the tower {big}\n        'lm_head': \"0\",\n    }\n",
        "# 视觉模块\ndevice_map = {'visual': 1, 'lm_head': 0}".encode("gbk"),
        "{“visual”：\u00a01， “lm_head”: 0}".encode(),
        b"import torch\nmem = {0: '8GiB'}\nm = load(x, device_map={'visual': torch.device('cuda', 1), 'lm_head': 0})",
        b'```json\n{"visual": 1, "lm_head": 0}\n```',
        b'// saved 2026-01-02\n{ // two cards\n "visual": 1, // the tower\n "lm_head": 0\n}',
        b'{"fits": true, "host": null, "device_map": {"visual": 1, "lm_head": 0}}',
    ],
)
def test_a_map_reads_the_same_however_it_was_saved(data, tmp_path):
    (tmp_path / "map").write_bytes(data)
    given = flags.given(flags.parse(["--device-map", str(tmp_path / "map")]), Settings)
    assert (read_map(given["device_map"]), given["placement"]) == (SMALL, "manual")


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "empty"),
        ('{"visual": 1,', "neither JSON nor a Python dict"),
        ('{"visual": "disk"}', "'visual' on 'disk'"),
        ('{"visual": -1}', "'visual' on -1"),
        ('{"visual": 0, "visual": 1}', "'visual' twice"),
        ('{f"layers.{i}": 0}', "computed"),
        ('{"visual": __import__("os").getpid()}', "Use a GPU's number"),
    ],
)
def test_a_broken_map_is_refused_with_its_cause(text, said):
    with pytest.raises(UserError, match=said):
        read_map(text)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"model.layers.8": 0}, "'model.layers.8', which this model does not have"),
        ({"model.layers.3": None}, "leaves out model.language_model.layers.3"),
        ({"lm_head": 4}, "'lm_head' on GPU 4"),
    ],
)
def test_a_map_that_does_not_match_is_refused_by_name(checkpoint, change, said):
    with pytest.raises(UserError, match=said):
        plan(checkpoint("qwen2"), {name: card for name, card in (OLD | change).items() if card is not None})


def test_layer_1_does_not_capture_layer_10(checkpoint):
    found = plan(checkpoint("qwen2-28"), {"": 0, "model.layers.1": 1})
    assert [name for name, card in found.device_map.items() if card == 1] == ["model.language_model.layers.1"]


def test_corrections_are_notes(checkpoint):
    found = plan(checkpoint("qwen2-tied"), OLD | {"model.layers.2.input_layernorm": 1})
    notes = " ".join(found.notes)
    assert "visual -> model.visual" in notes
    assert "layers.2 was cut across cards; it is now whole on GPU 0" in notes
    assert "lm_head is tied to model.language_model.embed_tokens, so it moved to GPU 1" in notes


def test_a_map_that_does_not_fit_names_the_card(checkpoint):
    settings = Settings(model=str(checkpoint("qwen2")), placement="manual", device_map='{"": 1}', reserve=0)
    assert "GPU 1 would need" in make_plan(settings, imagined("1GiB,100KiB"))[1].refusal


@pytest.mark.parametrize(
    "device_map",
    [
        OLD,
        OLD | {"model.layers.3": 1, "model.layers.6": 1, "visual.blocks.1": 0},
        OLD | {"model.layers.3": "cpu", "lm_head": "cpu"},
    ],
    ids=["old names", "back and forth", "partly on the CPU"],
)
def test_a_manual_map_answers_as_stock(device_map, checkpoint, files, rig):
    machine, folder = rig("2x24GiB").attach(), checkpoint("qwen2")
    with running(folder, placement="manual", device_map=json.dumps(device_map)) as model:
        reply = model.ask(question := user(files["clip"], "What happens?"))
    assert reply.ids == stock.answer(folder, [question], reply.media, 12)[1]
    for number, layer in enumerate(model.runner.model.model.language_model.layers):
        device, place = layer.mlp.up_proj.weight.device, device_map[f"model.layers.{number}"]
        assert str(device) == ("cpu" if place == "cpu" else f"cuda:{place}")
    assert (machine.races, machine.early_frees) == (0, 0)


def test_8_bit_blip2_with_a_vision_block_cut_across_cards_answers_two_turns_as_on_one(checkpoint, files, rig):
    cut = {"": 0, "vision_model.encoder.layers.2.mlp": 1, "vision_model.encoder.layers.2.mlp.activation_fn": 1}
    cut |= {"vision_model.encoder.layers.3": 1, "qformer": 1, "language_model": 2, "language_model.lm_head": 3}
    cut |= {f"language_model.model.decoder.layers.{n}": 3 for n in range(4, 8)}
    answers = []
    for cards, options in (("24GiB", {}), ("4x24GiB", {"placement": "manual", "device_map": json.dumps(cut)})):
        rig(cards).attach()
        with running(checkpoint("blip2"), quantize="8bit", dtype="float16", **options) as model:
            first = model.ask(question := user(files["photo"], "What is this?"), tokens=5)
            answers.append((first.ids, model.ask(question, said(first), user("Why?"), tokens=5).ids))
    assert any("layers.2 was cut" in note for note in model.plan.notes)
    assert set(model.plan.assignment.values()) == {0, 1, 2, 3}
    assert answers[0] == answers[1]


@pytest.mark.parametrize("family", ["qwen2-tied", "blip2", "smolvlm"])
def test_a_planned_map_loads_in_a_users_own_script(family, checkpoint, rig):
    from transformers import AutoModelForImageTextToText

    rig("3x24GiB").attach()
    device_map = make_plan(Settings(model=str(checkpoint(family))), imagined("3x24GiB"))[1].device_map
    model = AutoModelForImageTextToText.from_pretrained(checkpoint(family), device_map=device_map, use_kernels=False)
    assert {weight.device.index for weight in model.parameters()} == {0, 1, 2}


@pytest.mark.parametrize(
    "later",
    [
        "device_map['b'] = 1",
        "device_map.update({'b': 1})\nprint(device_map, device_map.get('a'))",
        "device_map |= {'b': 'cuda:1', 'c': 0}\ndel device_map['c']",
        "device_map = {'a': 0, 'b': 1}\nmodel = load(device_map=device_map)",
    ],
)
def test_lines_after_the_map_apply(later):
    script = f"device_map = {{'a': 0, 'b': 0}}\n{later}"
    in_a_function = f"def split():\n{textwrap.indent(script, '  ')}\n  return device_map\ndevice_map = split()"
    for text in (script, in_a_function, script.replace("device_map", "mine").replace("mine=", "device_map=")):
        assert read_map(text) == {"a": 0, "b": 1}


@pytest.mark.parametrize(
    "later",
    [
        "for i in range(2): device_map[f'layers.{i}'] = 1",
        "if many: device_map['b'] = 1",
        "device_map['b'] = last",
        "device_map.pop('a')",
        "other = device_map",
        "device_map = 'auto'",
    ],
)
def test_a_line_that_cannot_be_followed_is_refused_by_its_number(later):
    with pytest.raises(UserError, match="Line 3 "):
        read_map(f"\ndevice_map = {{'a': 0}}\n{later}")
