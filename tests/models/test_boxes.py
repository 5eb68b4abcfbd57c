"""Boxes and points in answers, from what the models write to the original's pixels and the page."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from playwright.sync_api import expect
from transformers import AutoTokenizer

import shardchat
from models.conversation import Attachment, Message, Request
from models.engine.output.detokenizer import Detokenizer
from models.grounding.conventions import ModelIdentity
from models.results import Origin, Reply, Shown
from models.serving.answer import Answer, UsageTimer
from tests.support.stand_in import StandIn

CAT = ("cat", [200, 200, 1000, 800])  # (100,200),(500,800) of 2000x1000
DOG = ("dog", [1200, 100, 1800, 500])


def answered(text, architecture="qwen2_vl", question="Where?", earlier=0, new=1, marked=""):
    files = [Attachment(f"{n}.jpg", f"{n}.jpg") for n in range(earlier + new)]
    messages = [Message("user", (*files[:earlier], "Hi")), Message("user", (*files[earlier:], question))]
    answer = Answer(Request(tuple(messages)), lambda *_: None, UsageTimer())
    answer.model = ModelIdentity(architecture)
    picture = {"kind": "image", "width": 560, "height": 280, "timestamps": (), "tokens": 200}
    media = [Shown(index=n, **picture, origin=Origin(2000, 1000)) for n in range(len(files))]
    answer.put(Reply(text=text, media=media, marked_text=marked))
    return list(answer)[-1].to_json()


def shapes(reply):
    return [(box["label"], box["quad"] or box["box"] or box["point"]) for box in reply["boxes"]]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("A <|object_ref_start|>cat<|object_ref_end|><|box_start|>(100,200),(500,800)<|box_end|>.", [CAT]),
        ("<ref>cat</ref><box>(100,200),(500,800)</box><box>(600,100),(9", [CAT]),
        ("<|box_start|>(100,200)<|box_end|>", [("", [200, 200])]),
        ("cat(100,200),(500,800) and dog(600,100),(900,500)", [CAT, DOG]),
        ("cat(100,200),(500,800)(600,100),(900,500)", [CAT, ("cat", DOG[1])]),
        ("好的，一只猫(100,200),(500,800)", [("一只猫", CAT[1])]),
        ("EXIT(10,20),(90,30),(90,60),(10,50)", [("EXIT", [[20, 20], [180, 30], [180, 60], [20, 50]])]),
        ("The bounding box of the cat is [0.1, 0.2, 0.5, 0.8].", [("", CAT[1])]),
        ('```json\n[{"bbox_2d": [100, 200, 500, 800], "label": "cat"},\n{"bbox_2d": [600, 100, 900, 5', [CAT]),
        (
            "[{'label': 'cat', 'bbox_2d': [500, 800, 100, 200],} {label: \"dog\", bbox_2d: [600,100,900,500]}",
            [CAT, DOG],
        ),
        ('{"bbox_2d": [100,200,500,800], "label": "cat", "bbox_2d": [600,100,900,500], "label": "dog"}', [CAT, DOG]),
        ('{"point_2d": ["100", "200"], "label": "a \\"}\\" \\u732b"}', [('a "}" 猫', [200, 200])]),
        ('{"bbox_2d": [100, 200, 500, 800], "label": "cat"}' * 3, [CAT]),
        ('{"bbox_2d": [0, 0, 1004, 1000]}', [("", [0, 0, 2000, 1000])]),
        ('<points x1="1" y1="2" x2="3" y2="4" alt="ears">ears</points>', [("ears", [2, 2]), ("ears", [6, 4])]),
        ("The line goes through (100,200),(500,800).", []),
        ("A(1,2),(3,4) and f(100, 200), (500, 800)", []),
        ('The counts are [100, 200, 500, 800], or {"sizes": [100, 200, 500, 800]}.', []),
        ("(100,200),(300,400),(500,600)", []),
    ],
)
def test_each_form_is_read_and_ordinary_numbers_are_not(text, expected):
    reply = answered(text)
    assert (shapes(reply), reply["notes"], reply["text"]) == (expected, [], text)


PIECES = [*"{}[](),:\"'\\\n 猫", "0", "500", "-7", ".5", '"bbox_2d": [', '"point_2d": [1, 2]', '"label": ', '"time": ']
PIECES += [
    '"image": ',
    "(10,20),(30,40)",
    "<box>",
    "</box>",
    "<quad>",
    "<points x1=3 y1=4",
    ">",
    "ſecond picture",
    "图0",
]


@given(st.lists(st.sampled_from([*PIECES, "[" * 2000]), max_size=30).map("".join))
def test_whatever_is_written_the_reply_comes_and_its_boxes_lie_within_the_picture(text):
    for box in answered(text + '"bbox_2d": [1, 2, 3, 4]', new=2)["boxes"]:
        numbers = box["box"] or box["point"]
        assert min(numbers) >= 0 and max(numbers[::2]) <= 2000 and max(numbers[1::2]) <= 1000


def test_the_architecture_decides_what_the_numbers_count():
    text = '[{"bbox_2d": [56, 56, 280, 224], "label": "cat"}]'
    assert shapes(answered(text, "qwen2_5_vl")) == [CAT]
    for architecture in ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"):
        assert shapes(answered(text, architecture)) == [("cat", [112, 56, 560, 224])]
    assert answered(text, "smolvlm")["boxes"] == []
    outside = answered('{"bbox_2d": [100, 200, 500, 800]}', "qwen2_5_vl")
    assert not outside["boxes"] and "outside the picture" in outside["notes"][0]


def test_names_as_servers_spell_them():
    def read(name):
        return getattr(ModelIdentity(names=(name,)).convention, "name", None)

    assert {read(name) for name in ("qwen2.5vl:7b", "/m/Qwen_Qwen2_5-VL-3B-Q4.gguf")} == {"Qwen2.5-VL"}
    assert [read(name) for name in ("Qwen/Qwen2-VL-7B", "qwen3-vl:8b", "Qwen3.6-27B")] == [
        "Qwen2-VL",
        "Qwen3-VL",
        "Qwen3.5",
    ]
    assert {read(name) for name in ("llava", "Qwen3-32B", "llava-onevision-qwen2-7b", "InternVL2-Qwen2.5-7B")} == {None}


def test_of_several_pictures_the_named_one_or_else_the_latest_is_taken_aloud():
    def taken(text="cat(100,200),(500,800)", **conversation):
        reply = answered(text, **conversation)
        return [box["index"] for box in reply["boxes"]], [note.split("'")[1] for note in reply["notes"]]

    assert taken(earlier=1) == ([1], [])
    assert taken(earlier=2, new=0) == ([1], ["1.jpg"])
    assert taken(earlier=1, question="Find it in the first picture") == ([0], ["0.jpg"])
    assert taken(new=3, question="在1.jpg里") == ([1], ["1.jpg"])
    both = "Picture 1: cat(100,200),(500,800)\nPicture 2: dog(600,100),(900,500)"
    assert taken(both, earlier=1, new=2) == ([1, 2], ["1.jpg", "2.jpg"])


def test_special_tokens_delimit_the_label_and_stay_out_of_the_text(checkpoint):
    tokenizer = AutoTokenizer.from_pretrained(checkpoint("qwen2-4"))
    names = [f"<|{name}_{end}|>" for name in ("object_ref", "box") for end in ("start", "end")]
    tokenizer.add_special_tokens({"additional_special_tokens": names})
    written = "{0}猫{1}{2}(600,100),(900,500){3} sits by a {0}cat{1}{2}(100,200),(500,800){3}".format(*names)
    output = Detokenizer(tokenizer, ())
    for token in tokenizer.encode(written, add_special_tokens=False):
        output.add(token)
    output.finish()
    assert output.text == "猫(600,100),(900,500) sits by a cat(100,200),(500,800)"
    assert shapes(answered(output.text, marked=output.marked_text)) == [("猫", DOG[1]), CAT]


@pytest.fixture
def sideways(tmp_path):
    """Stored at 1000x2000, and upright at 2000x1000."""
    (exif := Image.Exif())[0x0112] = 6
    Image.new("RGB", (1000, 2000), "grey").save(tmp_path / "phone.jpg", exif=exif)
    return tmp_path / "phone.jpg"


@pytest.mark.parametrize(
    ("name", "expected", "said"),
    [("Qwen2.5-VL-7B", [("cat", [0, 0, 1000, 1000])], "read as Qwen2.5-VL's"), ("mine", [], "not given as boxes")],
)
def test_another_servers_model_goes_by_its_name_aloud(sideways, name, expected, said):
    with StandIn(models=[name]) as server, shardchat.connect(server.url, api_key="secret") as model:
        server.deltas = [{"content": '{"bbox_2d": [0, 0, 714, 700], "label": "cat"}'}]
        reply = model.ask("Where?", sideways)
    assert (reply.media[0].width, reply.media[0].height) == (1416, 708)  # which that server makes 1428x700
    assert [(box.label, box.box) for box in reply.boxes] == expected and said in reply.notes[-1]


def test_the_api_gives_them_and_another_shardchat_passes_them_on(serve, sideways):
    question = '{"bbox_2d": [100, 200, 500, 800], "label": "cat"}'  # the scripted answer repeats it
    with shardchat.connect(serve().url) as model:
        assert shapes(model.ask(question, sideways)) == [CAT]
        [box] = model.ask(question, sideways, max_pixels=80_000).boxes  # it is sent shrunk
    assert box.box == CAT[1]


@pytest.mark.slow
def test_the_page_draws_them_with_labels_as_text_and_keeps_them(serve, person, sideways):
    label = "<img src=x onerror=alert(1)>"
    user = person(serve().url)
    user.ask(json.dumps({"bbox_2d": [100, 200, 500, 800], "label": label}), sideways)
    user.page.reload()
    expect(user.page.locator(".marked .box")).to_have_text(label)
    picture = user.page.locator(".marked img")
    expect(picture).to_have_js_property("naturalWidth", 1400)
    whole, box = picture.bounding_box(), user.page.locator(".marked .box").bounding_box()
    found = [(box["x"] - whole["x"]) / whole["width"], (box["y"] - whole["y"]) / whole["height"]]
    found += [box["width"] / whole["width"], box["height"] / whole["height"], whole["width"] / whole["height"]]
    assert found == pytest.approx([0.1, 0.2, 0.4, 0.6, 2], abs=0.01)
