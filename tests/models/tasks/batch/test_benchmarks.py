"""Tables laid out as public benchmarks are published, through `batch`."""

import base64
import io
import json
import shutil
from pathlib import Path

import datasets
import pandas as pd
import pytest
from PIL import Image

import shardchat
from tests.support import clips
from tests.support.batches import BOTH, outline, rows
from tests.support.released import DATA

ASK = "Answer with the letter of the correct option."


def png(colour="red", size=(64, 64)):
    Image.new("RGB", size, colour).save(data := io.BytesIO(), "PNG")
    return data.getvalue()


def said(server):
    return " ".join(server.result.stderr.split())


def test_video_mme_is_not_asked_blind_and_is_graded_by_group(batch_server):
    Path("videos/data").mkdir(parents=True)
    for name in ("fF.v93.mp4", "N1c.MP4"):
        clips.clip(Path("videos/data/x.mp4"), 2).rename(f"videos/data/{name}")
    clips.photo(Path("videos/data/N1c.jpg"), 0)
    table = {
        "video_id": ["001", "001", "002"],
        "duration": ["short", "short", "long"],
        "url": "https://www.youtube.com/watch?v=fF",
        "videoID": ["fF.v93", "fF.v93", "N1c"],
        "question": ["Q1", "Q2", "Q3"],
        "options": [["A. Apples.", "B. Candles."]] * 3,
        "answer": ["B", "A", "B"],
    }
    pd.DataFrame(table).to_parquet("test.parquet", row_group_size=2)
    assert "--column file=videoID" in batch_server.batch("test.parquet", status=2)
    assert "--media-root" in batch_server.batch("test.parquet", "--column", "file=videoID", status=2)
    flags = ["--column", "file=videoID", "--media-root", "videos"]
    assert "a column 'length'" in batch_server.batch("test.parquet", *flags, "--group-by", "length", status=2)

    batch_server.answer = lambda body: "Who knows." if "Q3" in outline(body) else r"\boxed{B}"
    flags += ["--group-by", "duration", "--prompt", "Be brief."]
    found = batch_server.batch("test.parquet", *flags)
    assert found[0]["prompt"] == f"Q1\nOptions:\nA. Apples.\nB. Candles.\n{ASK}\nBe brief."
    assert [(row["media"][0]["kind"], row["choice"], row["correct"]) for row in found] == [
        ("video", "B", True),
        ("video", "B", False),
        ("video", "", False),
    ]
    for words in ("fF.v93.mp4] Q1 Options: A. Apples.", "carried along: video_id, duration, url", "as wrong: 1."):
        assert words in said(batch_server)
    assert "duration short: 50.0% (1 of 2), 95% interval 9.4% to 90.5%" in said(batch_server)

    Path("videos/data/N1c.MP4").unlink()  # to make room for the next part of the download
    Path("videos/data/N1c.jpg").unlink()
    assert batch_server.batch("test.parquet", *flags, "--json") == found and not batch_server.streams
    summary = json.loads(batch_server.result.stdout)
    assert summary["groups"]["short"] == {"correct": 1, "graded": 2, "accuracy": 0.5}
    assert (summary["unreadable"], summary["group_intervals"]["long"]) == (1, [0, 0.7935])


def test_mmbench_has_its_pictures_in_base64_and_later_rows_point_to_them(batch_server):
    table = {
        "index": [7, 1000007],
        "question": 'Which "fruit"?',
        "hint": ["It is round.", None],
        "A": ["None", "pear"],
        "B": ["pear", "None"],
        "C": ["fig", None],
        "answer": ["A", "B"],
        "image": [base64.b64encode(png()).decode(), "7"],
    }
    pd.DataFrame(table).to_csv("dev.tsv", sep="\t", index=False)
    assert [row["text"] for row in batch_server.batch("dev.tsv")] == [
        f'u:[]Hint: It is round.\nWhich "fruit"?\nOptions:\nA. None\nB. pear\nC. fig\n{ASK}',
        f'u:[]Which "fruit"?\nOptions:\nA. pear\nB. None\n{ASK}',
    ]


def test_pictures_in_parquet_go_where_their_marks_are(batch_server):
    red, blue = (Image.open(io.BytesIO(png(colour, size))) for colour, size in (("red", (56, 56)), ("blue", (84, 84))))
    table = {"question": ["Like <image 2>?", "Count <image 1>"], "options": ["['<image 1>', 'no']", "[]"]}
    table |= {"image_1": [red, red], "image_2": [blue, None], "answer": ["B", "4"]}
    datasets.Dataset.from_dict(table).to_parquet("mmmu.parquet")
    first, second = batch_server.batch("mmmu.parquet")
    assert (first["text"], second["text"]) == (f"u:Like []?\nOptions:\nA. []\nB. no\n{ASK}", "u:Count []")
    assert [shown["width"] for shown in first["media"]] == [84, 56] and second["expected"] == "4"
    classes = datasets.Dataset.from_dict({"img": [red], "label": ["cat"]}).class_encode_column("label")
    classes.to_parquet("pets.parquet")
    [row] = batch_server.batch("pets.parquet", "--prompt", "Q", "--column", "expected=label", output="pets.jsonl")
    assert (row["text"], row["expected"]) == ("u:[]Q", "cat")


def test_the_other_forms_reach_the_model_and_are_graded(batch_server):
    choice = f"\nOptions:\nA. x\nB. y\n{ASK}"
    forms = [
        ({"image_path": "pics/a.png", "question": "Q", "answers": ["R", "S"]}, "u:[]Q", ["R", "S"]),
        ({"question_id": 1, "image": "pics/a.png", "text": "Q", "answer": "R"}, "u:[]Q", "R"),
        ({"images": ["pics/a.png"], "problem": "Q<image>", "solution": "R"}, "u:Q[]", "R"),
        ({"query": "Q", "answer": "R"}, "u:Q", "R"),
        ({"messages": [{"role": "user", "content": "Q"}], "solution": "R"}, "u:Q", "R"),
        ({"query": "Q", "choices": ["x", "y"], "answer": "y"}, f"u:Q{choice}", "B"),
        ({"question": "Q", "choices": {"text": ["x", "y"], "label": ["A", "B"]}, "answer": 0}, f"u:Q{choice}", "A"),
        ({"question": "Q", "options": "['x'\n 'y']", "answer": "(B) y", "solution": "S"}, f"u:Q{choice}", "B"),
        ({"question": "Q\n(A) x\n(B) y", "options": {"A": "x", "B": "y"}, "answer": "b"}, "u:Q\n(A) x\n(B) y", "B"),
        ({"prompt": "What does <video> do?", "image_count": 2, "answer": 0}, "u:What does <video> do?", 0),
    ]
    found = batch_server.batch([item for item, _, _ in forms])
    assert [(row["text"], row["expected"]) for row in found] == [form[1:] for form in forms]
    [row] = batch_server.batch([{"query": "Q", "chat_template_kwargs": {"enable_thinking": True}}])
    assert row["run"]["thinking"] == "on"


@pytest.mark.parametrize(
    ("answers", "letters"),
    [([0, 2], "AC"), ([1, 2], "BC"), ([1, 3], "AC"), (["2", "0"], "CA"), (["2", "7"], "AC"), (["1", "-1"], "B")],
)
def test_a_number_is_read_as_the_rest_of_its_column_is(batch_server, answers, letters):
    found = batch_server.batch([{"question": "Q", "choices": ["2", "5", "7"], "answer": one} for one in answers])
    assert "".join(row.get("expected", "") for row in found) == letters
    assert ("from 1" in said(batch_server), "not graded: 1" in said(batch_server)) == (3 in answers, "-1" in answers)


@pytest.mark.parametrize(
    ("more", "flag"),
    [
        ({"image_id": 42}, "file=image_id"),
        ({"source": "a.jpg"}, "file=source"),
        ({"videoName": "v_01", "question": "<video>Q"}, "file=videoName"),
        ({"image": "pics/a.png", "right": "pics/b.png"}, "file=image,right"),
        ({"question": "<image>\nQ"}, "file=COLUMN"),
        ({"candidates": ["x", "y"]}, "options=candidates"),
        ({"a0": "x", "a1": "y"}, "options=a0,a1"),
        ({"choice_a": "x", "choice_b": "y"}, "options=choice_a,choice_b"),
        ({"correct_choice": 1}, "expected=correct_choice"),
        ({"Ground truth": "x"}, "expected=Ground truth"),
    ],
)
def test_what_looks_needed_and_is_unused_stops_the_batch_and_names_its_flag(batch_server, more, flag):
    items = [{"question": "Fine"}, {"question": "Q"} | more]
    assert f"--column {flag}" in batch_server.batch(items, status=2) and not batch_server.streams
    assert len(batch_server.batch(items, "--column", flag.partition("=")[0] + "=")) == 2


def test_columns_are_named_in_python_as_on_the_command_line(batch_server):
    table = pd.DataFrame({"pic": ["a", "gone"], "frage": "Q", "a0": "x", "a1": "y", "gt": 1, "topic": "T"})
    table.to_csv("list.csv", index=False)
    named = {"file": "pic", "prompt": "frage", "options": ["a0", "a1"], "expected": "gt"}
    batch_server.answer = lambda body: "y"
    with shardchat.connect(batch_server.url, api_key="none") as model:
        for source in (table, "list.csv"):
            found = model.batch(source, column=named, media_root="data", group_by="topic")
            assert [bool(row.error) for row in found] == [False, True]
            assert found.summary.groups == {"T": {"correct": 1, "graded": 1, "accuracy": 1}}
        with pytest.raises(shardchat.Error, match='`column="file=pic"`'):
            model.batch(table, "Q")
        with pytest.raises(shardchat.Error, match="list is empty"):
            model.batch([])


@pytest.mark.parametrize(("name", "extent"), [("Qwen2-VL-7B", (1000, 1000)), ("Qwen2.5-VL-7B", (560, 280))])
def test_objects_fill_the_marks_in_the_models_own_coordinates(batch_server, name, extent):
    Path("data/wide.png").write_bytes(png(size=(560, 280)))
    batch_server.models = [name]
    box = [extent[0] // 4, extent[1] // 2, extent[0] // 2, extent[1]]
    batch_server.answer = lambda body: json.dumps({"bbox_2d": box}) if "Find cat" in outline(body) else outline(body)
    find = {"images": ["wide.png"], "query": "<image>Find <ref-object>"}
    items = [
        find | {"response": "<bbox>", "objects": {"ref": ["cat"], "bbox": [[145, 140, 280, 275]]}},
        find | {"answer": "<bbox>", "objects": {"ref": ["cat"], "bbox": [[0.25, 0.5, 0.5, 1]], "bbox_type": "norm1"}},
        find | {"response": "<bbox>", "objects": {"ref": ["cat"], "bbox": [[300, 0, 560, 280]]}},
        {"images": ["wide.png"], "query": "What is <bbox>?", "objects": {"bbox": [[140, 140, 280, 280]]}},
        find,
    ]
    *graded, asked, bare = batch_server.batch(items, status=1)
    assert [row["correct"] for row in graded] == [True, True, False] and graded[1]["expected"] == "[140, 140, 280, 280]"
    assert asked["text"] == f"u:[]What is {box}?" and "no 'objects'" in bare["error"]


def test_an_item_without_a_prompt_costs_its_row_and_an_empty_list_is_called_that(batch_server):
    found = batch_server.batch([{"file": "pics/a.png"}, {"file": "pics/b.png", "prompt": "Q"}], status=1)
    assert "--prompt" in found[0]["error"] and found[1]["text"] == "u:[]Q"
    assert "--prompt" in batch_server.batch([{"file": "pics/a.png", "id": 1}], status=2)
    pd.DataFrame({"question": []}).to_parquet("e.parquet")
    for name, text in {
        "e.jsonl": "\n",
        "e.json": "[]",
        "e.csv": "",
        "e.tsv": "question\tA\n",
        "e.parquet": None,
    }.items():
        if text is not None:
            Path(name).write_text(text)
        assert f"'{name}' is empty" in batch_server.batch(name, status=2)
    Path("e.parquet").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "Git LFS" in batch_server.batch("e.parquet", status=2)


def test_a_responses_body_takes_what_the_route_takes(batch_server):
    body = {
        "input": "Q",
        "instructions": "S",
        "max_output_tokens": 9,
        "reasoning": {"effort": "low", "summary": "auto"},
        "text": {"verbosity": "medium"},
        "include": ["message.output_text.logprobs"],
        "truncation": "auto",
        "safety_identifier": "me",
        "tools": [{"type": "function", "name": "look"}],
    }
    items = [{"url": "/v1/responses", "body": body | more} for more in ({}, {"previous_response_id": "r"})]
    row, refused = batch_server.batch(items, status=1)
    assert (row["text"], row["run"]["max_new_tokens"], row["run"]["thinking"]) == ("s:S | u:Q", 9, "on")
    assert row["logprobs"] and "stores no responses" in refused["error"]


@BOTH
def test_rows_that_a_release_graded_are_graded_again_without_a_request(batch_server, name):
    shutil.copytree(DATA / "graded", ".", dirs_exist_ok=True)
    assert [str(row.get("correct", "")).lower() for row in rows(name)] == ["true", "false", "", "", "false", "", ""]
    found = batch_server.batch("list.jsonl", output=name)
    assert [str(row.get("correct", "")).lower() for row in found] == ["false", "true", "true", "true", "true", "", ""]
    assert not batch_server.streams and "(4 of 5)" in said(batch_server)
    assert batch_server.batch("list.jsonl", output=name) == found and len(list(Path().glob("out.before-*"))) == 1
