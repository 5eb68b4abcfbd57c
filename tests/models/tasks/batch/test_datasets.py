"""A researcher's lists in `batch`: their forms, their labels, their options and their accuracy."""

import codecs
import csv
import io
import json
from pathlib import Path

import datasets
import pandas as pd
import pytest
from PIL import Image

import shardchat
from models.media.loader import MediaLoader
from tests.support import clips, pdfs, program
from tests.support.batches import rows


def turns(*texts, role="role", content="content", names=("user", "assistant")):
    return [{role: names[number % 2], content: text} for number, text in enumerate(texts)]


def test_every_form_reaches_the_model_with_its_files_in_their_places(batch_server):
    shared = {"role": "from", "content": "value", "names": ("human", "gpt")}
    body = {"model": "gpt-4o", "max_tokens": 7, "messages": [program.asking("Q", program.part("data/pics/a.png"))]}
    forms = {
        "u:[][]Q": {"files": ["pics/a.png", "pics\\b.png"], "prompt": "Q", "expected": "A"},
        "s:S | u:Q": {"prompt": "Q", "system": "S", "expected": "A"},
        "u:Who?[] | a:She. | u:And [] too?": {
            "messages": turns("Who?<image>", "She.", "And <image> too?", "<think>Hm.</think>\nA"),
            "images": ["pics/a.png", "pics/b.png"],
        },
        "u:[]Q": {"image": "pics/a.png", "conversations": turns("<image>\nQ", "A", **shared)},
        "u:[]Unmarked": {"images": ["pics/a.png"], "messages": turns("Unmarked", "A")},
        "u:H | a:R | u:Q": {"query": "Q", "response": "A", "history": [["H", "R"]]},
        "u:I\nQ": {"instruction": "I", "input": "Q", "output": "A"},
        "u:P": {"conversation": [{"human": "P", "assistant": "A"}]},
    }
    items = [item | {"id": number, "split": "test"} for number, item in enumerate(forms.values())]
    items.append({"custom_id": "r-1", "method": "POST", "url": "/v1/chat/completions", "body": body})
    Path("data/list.json").write_text(json.dumps(items, indent=2), "utf-8-sig")
    *found, last = batch_server.batch("data/list.json")
    assert [row["text"] for row in found] == [*forms]
    assert [(row["id"], row["input"], row["expected"], row["correct"]) for row in found] == [
        (number, {"split": "test"}, "A", False) for number in range(len(forms))
    ]
    assert (last["id"], last["text"], last["run"]["max_new_tokens"]) == ("r-1", "u:[]Q", 7) and "input" not in last
    assert batch_server.batch("data/list.json") == [*found, last] and not batch_server.streams


@pytest.mark.parametrize(
    ("encoding", "delimiter", "above"),
    [("utf-8-sig", ",", ""), ("utf-16", "\t", "Test set\r\n\r\n"), ("gbk", ";", "sep=;\r\n")],
)
@pytest.mark.slow
def test_a_table_reads_the_same_however_it_was_saved(batch_server, encoding, delimiter, above):
    prompt = "这张图片里有什么动物？请用一句话回答,\n并且说明它的颜色。"
    table = [
        ["ID", "File ", "Prompt", "Max tokens", "crop", "备注"],
        ["007", "pics\\a.png", prompt, "5", "0,0,56,56", "好"],
        [""] * 6,
    ]
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows([*table, ["8", "", "Text alone"]])
    Path("data/list.csv").write_bytes(codecs.encode(above + text.getvalue(), encoding))
    first, second = batch_server.batch("data/list.csv")
    assert (first["id"], first["text"], first["input"]) == ("007", f"u:[]{prompt}", {"备注": "好"})
    assert (first["media"][0]["width"], first["run"]["max_new_tokens"], second["text"]) == (56, 5, "u:Text alone")


def test_an_option_applies_or_costs_its_row_and_a_failed_row_is_not_graded(batch_server):
    pdfs.pdf(Path("data/a.pdf"), 3)
    clips.clip(Path("data/a.mp4"), 6)
    wrong = {
        "Did you mean 'temperature'": {"temprature": 1},
        "--temperature": {"temperature": "hot"},
        "'quantize' is settled": {"quantize": "4bit"},
        "there is no document": {"file": "pics/a.png", "pages": "2"},
        "needs a video": {"file": "pics/a.png", "start": 2},
        "Did you mean 'pages'": {"file": "a.pdf", "page": 2},
        "cannot honour 'audios'": {"audios": ["a.wav"]},
        "more of <image>": {"messages": turns("<image><image>Q"), "images": ["pics/a.png"]},
        "no message from the user": {"messages": turns("")},
        "is not fetched": {"image": "https://example.invalid/a.png"},
    }
    good = [
        {"file": "a.pdf", "pages": [2], "temperature": 0.5, "context": "A paragraph.", "speed": 3},
        {"file": "a.mp4", "start": "@8:20:02", "end": "@8:20:04", "clock": "8:20:00"},
        {"file": "a.mp4", "start": "0:04"},
    ]
    batch_server.answer = lambda body: "The answer is (B)."
    items = [{"prompt": "Q", "expected": "BC"[n == 0]} | item for n, item in enumerate([*good, *wrong.values()])]
    found = batch_server.batch(items, status=1)
    assert [shown["page"] for shown in found[0]["media"]] == [2] and found[0]["run"]["temperature"] == 0.5
    assert [(min(times := row["media"][0]["timestamps"]), int(max(times))) for row in found[1:3]] == [(2, 4), (4, 5)]
    assert all(cause in row["error"] and "correct" not in row for cause, row in zip(wrong, found[3:], strict=True))
    assert (
        "Accuracy: 66.7% (2 of 3)" in (said := " ".join(batch_server.result.stderr.split()))
        and "nor wrong: 10." in said
    )
    assert len(batch_server.batch(items, "--json", status=1)) == len(items)
    assert (
        json.loads(batch_server.result.stdout).items()
        >= {"graded": 3, "correct": 2, "failed": 10, "resumed": 3}.items()
    )


@pytest.mark.parametrize("output", ["out.jsonl", "out.csv"])
@pytest.mark.slow
def test_only_an_edited_item_is_asked_again(batch_server, output):
    items = [{"file": "pics/a.png", "prompt": f"Q{n // 2}", "expected": "u:[]q0"} for n in range(4)]
    assert len(batch_server.batch(items, output=output)) == 4
    items = [{"prompt": "New"}, *items[:3], items[3] | {"prompt": "Edited"}]
    found = batch_server.batch(items, output=output)
    assert [row["text"] for row in found] == ["u:New", "u:[]Q0", "u:[]Q0", "u:[]Q1", "u:[]Edited"]
    assert len(batch_server.streams) == 2 and "(2 of 4)" in " ".join(batch_server.result.stderr.split())
    assert len(batch_server.batch(items[:2], output=output)) == 2 and len(rows(output.replace(".", ".before-2."))) == 5


def test_a_row_that_was_written_without_its_labels_gains_them(batch_server):
    [before] = batch_server.batch([{"file": "pics/a.png", "prompt": "Q"}])
    [after] = batch_server.batch([{"file": "pics/a.png", "prompt": "Q", "id": 4, "expected": "u:[]Q"}])
    assert after == before | {"id": 4, "expected": "u:[]Q", "correct": True} and not batch_server.streams


def test_questions_about_one_video_decode_it_once_and_come_back_in_order(batch_server, monkeypatch):
    decoded, frames = [], MediaLoader.frames
    monkeypatch.setattr(
        MediaLoader, "frames", lambda self, view, *rest: decoded.append(view) or frames(self, view, *rest)
    )
    for seconds in (2, 3, 4):
        clips.clip(Path(f"data/{seconds}.mp4"), seconds)
    found = batch_server.batch([{"id": n, "file": f"{2 + n % 3}.mp4", "prompt": f"Q{n}"} for n in range(15)])
    assert [row["id"] for row in found] == list(range(15)) and len(decoded) == 3


def test_a_schema_gives_a_table_a_column_for_each_field(batch_server):
    fields = {"name": {"type": "string"}, "total": {"type": "number"}, "lines": {"type": "array"}, "note": {}}
    Path("schema.json").write_text(json.dumps({"type": "object", "properties": fields}))
    batch_server.answer = lambda body: '{"name": "=cmd()", "total": -5.5, "lines": [{"a": "猫"}]}'
    row = batch_server.batch("data/pics", "--prompt", "Q", "--schema", "schema.json", output="out.csv")[0]
    assert [row[f"answer.{name}"] for name in fields] == ["'=cmd()", "-5.5", '[{"a": "猫"}]', ""]


def test_python_takes_a_dataset_with_pictures_and_its_rows_make_a_data_frame(batch_server):
    pictures = [Image.new("RGB", (64, 64), colour) for colour in ("red", "blue", "red")]
    table = {"id": [1, 2, 3], "image": pictures, "prompt": ["A", "B", None], "expected": ["u:[]A", "no", None]}
    dataset = datasets.Dataset.from_dict(table)
    with shardchat.connect(batch_server.url, api_key="none") as model:
        frame = pd.DataFrame(model.batch(dataset, "Else", output="out.csv"))
        assert frame.text.tolist() == ["u:[]A", "u:[]B", "u:[]Else"] and frame.correct.mean() == 0.5
        batch_server.streams.clear()
        assert [row.id for row in model.batch(iter(dataset), "Else", output="out.csv")] == [1, 2, 3]
        assert not batch_server.streams
        [row] = model.batch(pd.DataFrame([{"prompt": "Q", "top_logprobs": 2, "seed": float("nan")}]))
        assert [one.token for one in row.logprobs[0].top_logprobs] == ["u:Q", "No"]


def test_a_chat_goes_on_from_messages_and_gives_them_back(batch_server):
    with shardchat.connect(batch_server.url, api_key="none") as model:
        given = [{"role": "system", "content": "S"}, program.asking("Q", program.part("data/pics/a.png"))]
        chat = model.chat([*given, {"role": "assistant", "content": "A"}])
        reply = chat.ask("More?", pdfs.pdf(Path("a.pdf")), pages=2, logprobs=True)
        assert reply.text == "s:S | u:[]Q | a:A | u:\nPage 2 of 3 (a.pdf):[]More?" and reply.logprobs[0].logprob == -0.5
        assert chat.messages[:2] == given and chat.messages[-1] == {"role": "assistant", "content": reply.text}
        assert model.chat(json.loads(json.dumps(chat.messages))).ask("End").text == chat.ask("End").text
        assert model.ask("Q").logprobs is None
        with pytest.raises(shardchat.Error, match="role 'narrator'"):
            model.chat([{"role": "narrator", "content": "Once"}])
