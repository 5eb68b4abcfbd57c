"""`batch`, from the command line and from Python, and the pool beneath it."""

import base64
import contextlib
import csv
import functools
import io
import itertools
import json
import os
import shutil
import signal
import subprocess
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
from PIL import Image

import shardchat
from models.backends.base import Backend
from models.conversation import Attachment, Request, question
from models.errors import UserError
from models.results import Reply
from models.serving.manager import Manager
from models.settings import Settings
from models.tasks import asker
from models.tasks.batch.importing import Import
from models.utils.slots import CancelledError
from tests.support import clips
from tests.support.batches import BOTH, rows
from tests.support.program import APP, EXACT, run, run_json, until
from tests.support.stand_in import StandIn


class Echo(Backend):
    """Answers with the prompt and the file's bytes, and opens no decoder. Some contents are orders to it."""

    def __init__(self, settings, loader, seen):
        super().__init__(settings)
        self.seen, self.model, self.held = seen, settings.model or "echo", []
        seen["loads"] += 1

    def start(self, report):
        pass

    def close(self):
        for sink in self.held:
            sink(UserError("It stopped.", "unavailable"))

    def submit(self, request, sink):
        paths = [file.path for file in request.attachments]
        self.seen["asked"] += [path.name for path in paths]
        content = "".join(path.read_text() if path.is_file() else "bad" for path in paths)
        reply = Reply(text=f"{request.messages[0].text} {content}", completion_tokens=1)
        if self.seen["down"] or content == "unavailable":
            sink(UserError("It is down.", "unavailable"))
        elif content in ("bad", "busy"):
            sink(UserError("It cannot be used.", "busy" if content == "busy" else "invalid_request"))
        elif content in ("hang", "crash") or self.failure:
            self.held.append(sink)
            self.failure = self.failure or "It crashed." * (content == "crash")
        elif content == "slow":
            self.held.append(sink)
            threading.Timer(0.05, lambda: self.failure or sink(reply)).start()
        else:
            sink(reply)
        return lambda: sink(Reply(finish_reason="cancelled"))


@pytest.fixture
def seen(monkeypatch, tmp_path):
    seen = {"loads": 0, "asked": [], "down": False}
    seen["backend"] = functools.partial(Echo, seen=seen)
    monkeypatch.setattr("cli.batch.Manager", functools.partial(Manager, make_backend=seen["backend"]))
    monkeypatch.setattr("models.tasks.batch.batch.planned_fingerprint", lambda settings: settings.model or "echo")
    monkeypatch.setattr("models.serving.media.MediaService.has_files", lambda *_: False)  # they hold orders to Echo
    monkeypatch.setattr(asker, "RETRY_PAUSES", (0.01, 0.01))
    monkeypatch.setattr(asker, "BUSY_PAUSE", 0.01)
    monkeypatch.chdir(tmp_path)
    return seen


def make(files, folder="photos"):
    for name, content in files.items():
        (path := Path(folder, name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content)


def batch(*words, output="out.jsonl", prompt="Say", status=0):
    result = run("batch", *words, "--prompt", prompt, "--output", output, here=True)
    assert result.returncode == status, result.stderr
    return result


def names(name="out.jsonl"):
    return [os.path.basename(row["file"]) for row in rows(name)]


@BOTH
def test_each_file_gets_one_row_in_order_and_a_rerun_replaces_the_failed(seen, name, monkeypatch):
    odd = os.fsdecode(b"caf\xe9.jpg")
    make({"2 猫.JPG": "slow", "10.png": "bad", odd: "x", "in/a.pdf": "x", "._2.jpg": "", ".git/a.png": "", "a.doc": ""})
    output = f"photos/{name}"
    assert "It cannot be used" in batch("photos", "photos/../photos/10.png", output=output, status=1).stderr
    first = rows(output)
    assert names(output)[:2] == ["2 猫.JPG", "10.png"] and len(first) == 4
    assert {*first[0]} - {"error"} == {"file", "fingerprint", *Reply().to_json()}
    assert first[1]["error"] == "It cannot be used."
    make({"10.png": "mended"})
    seen["asked"].clear()
    monkeypatch.chdir("photos/in")
    summary = json.loads(batch("..", "--json", output=f"../{name}").stdout)
    assert seen["asked"] == ["10.png"] and (summary["answered"], summary["resumed"], summary["failed"]) == (1, 3, 0)
    again = rows(f"../{name}")
    assert again.pop(1)["text"] == "Say mended" and again == [first[0], *first[2:]]
    assert "4 answered earlier by echo" in batch("..", output=f"../{name}").stderr and seen["loads"] == 2


@pytest.mark.slow
@BOTH
def test_a_file_cut_at_any_byte_gives_back_only_whole_answers(seen, name):
    make({"a.jpg": '猫,\n"狗"', "b.jpg": "bad", "c.jpg": "一\r\n二"})
    batch("photos", output=name, status=1)
    data = Path(name).read_bytes()

    def answers_in(part):
        found = Import(io.BytesIO(part))
        return [row for row, _ in (found.table() if name.endswith(".csv") else found.json_lines()) if row.get("text")]

    whole = answers_in(data)
    assert [row["text"] for row in whole] == ['Say 猫,\n"狗"', "Say 一\n二"]
    for cut in range(len(data)):
        answers = answers_in(data[:cut])
        assert answers == whole[: len(answers)]
    for cut in (0, 2, data.index("猫".encode()) + 1, data.index("二".encode()), len(data) - 1):
        Path(name).write_bytes(data[:cut])
        batch("photos", output=name, status=1)
        assert sorted(names(name)) == ["a.jpg", "b.jpg", "c.jpg"]


@BOTH
def test_an_output_is_read_only_where_the_store_is_behind_it_or_damaged(seen, name, monkeypatch):
    imports = []
    monkeypatch.setattr("models.tasks.batch.output.Import", lambda file: imports.append(file) or Import(file))
    make({"a.jpg": "x", "b.jpg": "y"})
    batch("photos", output=name)
    written, status = Path(name).read_bytes(), os.stat(name)
    batch("photos", output=name)
    assert not imports and os.stat(name).st_mtime_ns == status.st_mtime_ns
    Path(f".{name}.rows").write_bytes(b"junk" * 999)
    batch("photos", output=name)
    assert len(imports) == 1 and Path(name).read_bytes() == written and len(seen["asked"]) == 2
    Path(name).write_bytes(b"".join(line for line in written.splitlines(True) if b"a.jpg" not in line))
    make({"a.jpg": "z"})
    batch("photos", output=name)
    assert [row["text"] for row in rows(name)] == ["Say z", "Say y"] and seen["asked"][2:] == ["a.jpg"]
    assert b"Say x" not in b"".join(path.read_bytes() for path in Path().glob(f".{name}.*"))


def test_edits_and_added_columns_last_through_later_runs_or_are_kept_in_a_copy(seen):
    make({"a.jpg": "x", "b.jpg": "bad"})
    batch("photos", output="out.csv", status=1)
    first, failed = rows("out.csv")
    edited = [first | {"text": "Mine", "tokens_per_second": "1,5", "sum": "=A1+1"}, failed | {"sum": "Look again"}]
    with open("out.csv", "w", newline="") as file:
        csv.writer(file).writerows([edited[0], *(row.values() for row in edited)])
    for added in ("b.jpg", "0.jpg"):
        make({added: "y"})
        batch("photos", output="out.csv")
    assert names("out.csv") == ["0.jpg", "a.jpg", "b.jpg"] and rows("out.csv")[1] == edited[0]
    assert rows("out.before-1.csv") == edited and not Path("out.before-2.csv").exists()


def test_a_csv_keeps_formulas_as_text_and_resumes_after_a_spreadsheet_saved_it(seen):
    make({"a.jpg": "小狗"})
    batch("photos", output="out.csv", prompt="=1+1")
    assert Path("out.csv").read_bytes().startswith(b"\xef\xbb\xbffile,text,")
    [row] = rows("out.csv")
    assert row["text"] == "'=1+1 小狗"
    del row["reasoning"]
    csv.writer(saved := io.StringIO(), delimiter=";").writerows([[*row, "mine"], [], [*row.values(), "good"]])
    Path("out.csv").write_bytes(saved.getvalue().strip().encode("gbk"))
    assert "CSV UTF-8" in batch("photos", output="out.csv", prompt="=1+1", status=2).stderr
    Path("out.csv").write_bytes(saved.getvalue().strip().encode())
    make({"b.jpg": "x"})
    batch("photos", "--captions", output="out.csv", prompt="=1+1")
    found = csv.DictReader(io.StringIO(Path("out.csv").read_text("utf-8-sig")), delimiter=";")
    assert [(row["mine"], row["reasoning"], row["error"]) for row in found] == [("good", "", ""), ("", "", "")]
    assert seen["asked"] == ["a.jpg", "b.jpg"] and Path("photos/a.txt").read_text() == "=1+1 小狗"


@BOTH
def test_a_list_as_users_write_it(seen, name):
    make({"a.jpg": "x"})
    lines = ['"a.jpg"', "", '{"file": "a.jpg", "prompt": "Why"}', '{"file": "./a.jpg"}', "a.jpg", '"gone.jpg"']
    Path("photos/list.jsonl").write_text("\r\n".join(lines), "utf-8-sig")
    batch("photos/list.jsonl", output=name, status=1)
    assert names(name) == ["a.jpg", "a.jpg", "list.jsonl:5", "gone.jpg"] and "Line 5" in rows(name)[2]["error"]
    assert [row["text"] for row in rows(name)[:2]] == ["Say x", "Why x"]
    Path("photos/list.jsonl").write_text("\n".join(lines[:4]))
    batch("photos/list.jsonl", output=name)
    assert names(name) == ["a.jpg", "a.jpg"] and seen["loads"] == 1


def test_mistakes_are_refused_before_loading_and_leave_every_file_alone(seen):
    foreign = {
        "list.jsonl": '{"file": "photos/a.jpg"}',
        "data.jsonl": '{"a": 1}\n',
        "t.csv": "file,age\n",
        "x.csv": '"',
        "labels.csv": "file,text,label",
    }
    make({"photos/a.jpg": "x", "empty/a.txt": "", "folder.csv/a": "", **foreign}, ".")
    before = sorted(Path().rglob("*"))
    assert "'gone' cannot be read" in batch("photos", "gone", status=2).stderr
    assert "No picture" in batch("empty", "empty/a.txt", status=2).stderr
    assert "--prompt" in batch("photos", prompt=" ", status=2).stderr
    assert "--output" in batch("photos", output="", status=2).stderr
    assert ".jsonl or .csv" in batch("photos", output="out.json", status=2).stderr
    for output in ("gone/out.csv", "folder.csv"):
        assert "cannot be written" in batch("photos", output=output, status=2).stderr
    for output, content in foreign.items():
        assert "left as it is" in batch("photos", output=output, status=2).stderr
        assert Path(output).read_text() == content
    assert sorted(Path().rglob("*")) == before and not seen["loads"]


def test_answers_to_another_question_are_never_passed_off_as_new(seen):
    make({"a.jpg": "x"})
    variables = {"SHARDCHAT_PROMPT": "Say", "SHARDCHAT_OUTPUT": "out.jsonl"}
    assert run("batch", "photos", env=variables, here=True).returncode == 0
    assert "another --prompt ('Say')" in batch("photos", prompt="Count", status=2).stderr
    assert "another --model ('echo')" in batch("photos", "--model", "other", status=2).stderr
    assert "another --max-new-tokens" in batch("photos", "--model", "echo", "--max-new-tokens", 5).stderr
    shutil.copy("out.jsonl", "copy.jsonl")
    assert "another question" in batch("photos", output="copy.jsonl", prompt="Count", status=2).stderr
    os.remove("out.jsonl")
    batch("photos", "--model", "other", prompt="Count")
    make({"b.jpg": "x"})
    assert "another --model ('other')" in batch("photos", prompt="Count", status=2).stderr
    assert [row["text"] for row in rows()] == ["Count x"]


def test_captions_never_overwrite_and_a_missing_one_is_made_from_its_row(seen, monkeypatch):
    make({"a.jpg": "slow", "a.png": "x", "b.jpg": "x", "b.txt": "mine", "c.1.jpg": "猫", "d.jpg": "bad"})
    batch("photos", "--captions", status=1)
    captions = {path.name: path.read_text() for path in Path("photos").glob("*.txt")}
    assert captions == {"a.txt": "Say slow", "b.txt": "mine", "c.1.txt": "Say 猫"}
    assert "belongs to 'a.jpg'" in rows()[1]["notes"][0]
    for name in ("c.1.txt", "d.jpg"):
        os.remove(f"photos/{name}")
    with monkeypatch.context() as full:
        full.setattr(Path, "write_bytes", lambda *_: open("/", "wb"))  # noqa: SIM115
        assert "'c.1.txt' cannot be written" in batch("photos", "--captions", status=1).stderr
    batch(*Path("photos").iterdir(), "--captions")
    assert Path("photos/c.1.txt").read_text() == "Say 猫" and seen["loads"] == 1


def test_a_dead_backend_stops_the_batch_and_files_that_fail_do_not(seen):
    make({f"{number}.jpg": "unavailable" if number < 12 else "x" for number in range(100)})
    seen["down"] = True
    assert "no longer answers" in batch("photos", "--max-batch", 4, status=1).stderr
    assert len(set(seen["asked"])) < 20
    seen["down"] = False
    batch("photos", "--max-batch", 4, status=1)
    assert [bool(row.get("error")) for row in rows()] == [True] * 12 + [False] * 88


def test_a_file_that_takes_the_backend_down_costs_one_row(seen, monkeypatch):
    monkeypatch.setattr("models.serving.supervisor.FIRST_PAUSE", 0)
    make({"a.jpg": "slow", "b.jpg": "crash", "c.jpg": "slow"})
    batch("photos", status=1)
    assert [bool(row.get("error")) for row in rows()] == [False, True, False]


def test_the_pool_keeps_to_its_width_and_stops_when_it_is_cancelled(seen, monkeypatch):
    make({"hang": "hang", "busy": "busy"}, ".")
    closed, cancelled, settings = threading.Event(), threading.Event(), Settings(time_limit=30, max_batch=3)
    monkeypatch.setattr(asker, "time", SimpleNamespace(monotonic=itertools.count(step=10).__next__))
    monkeypatch.setattr(asker, "BUSY_PAUSE", 0)

    def requests(name, count):
        try:
            file = Attachment(Path(name), name)
            yield from ((number, Request((question("Say", [file]),))) for number in range(count))
        finally:
            closed.set()

    with contextlib.closing(Manager(settings, seen["backend"])) as manager:
        manager.apply(settings).result()
        [(_, outcome)] = asker.Pool(manager, cancelled, False).send(requests("busy", 1))
        assert outcome.code == "busy" and len(seen["asked"]) == 3
        assert list(asker.Pool(manager, cancelled, False).send([])) == []
        manager.admission.settings = Settings(max_batch=3)
        closed.clear()
        threading.Thread(target=lambda: until(lambda: seen["asked"].count("hang") == 3) and cancelled.set()).start()
        with pytest.raises(CancelledError):
            list(asker.Pool(manager, cancelled, False).send(requests("hang", 100)))
        until(lambda: closed.is_set() and not manager.requests, 10)
        assert seen["asked"].count("hang") == 3


def test_python_gives_rows_in_order_resumes_and_stops_with_the_loop(tmp_path):
    for name in "abcdef":
        clips.photo(tmp_path / f"{name}.png", size=(84, 112) if name == "f" else (112, 84))
    (tmp_path / "b.png").write_text("not a picture")
    output, has_stopped = tmp_path / "out.csv", threading.Event()

    def hold_the_last(body):
        """Else all the others may overtake the first, and leave nothing to stop."""
        [url] = [part["image_url"]["url"] for part in body["messages"][-1]["content"] if "image_url" in part]
        width, height = Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))).size
        if height > width:
            has_stopped.wait(60)
        return "Two words"

    with StandIn() as server, shardchat.connect(server.url, api_key="secret", max_batch=2) as model:
        server.answer = hold_the_last
        for row in model.batch([tmp_path], "Say", output=output):
            assert (row.file, row.text, row.error) == (str(tmp_path / "a.png"), "Two words", None)
            with pytest.raises(shardchat.Error, match="Another batch"):
                model.batch(tmp_path, "Say", output=output)
            break
        until(lambda: not model._manager.requests, 10)
        assert len(rows(output)) < 6
        has_stopped.set()
        found = list(model.batch(str(tmp_path), "Say", output=output, captions=True))
        assert [Path(one.file).stem for one in found] == list("abcdef") and "b.png" in found[1].error
        assert found[0] == row and found[0].media[0].kind == "image" and (tmp_path / "a.txt").exists()
        [row] = model.batch([Image.new("RGB", (64, 64))], "Say", max_new_tokens=3)
        assert (row.file, str(row), server.streams[-1]["max_tokens"]) == ("image 1", "Two words", 3)
        with pytest.raises(shardchat.Error, match="cannot be read"):
            model.batch(["gone"], "Say")


@pytest.mark.slow
def test_a_real_model_answers_as_ask_does_after_an_interruption_and_a_kill(checkpoint, tmp_path):
    for number in range(60):
        clips.photo(tmp_path / f"{number}.png", seed=number % 3)
    output = tmp_path / "out.jsonl"
    flags = ["--model", checkpoint("qwen2-4"), "--gpus", "cpu", *EXACT, "--max-new-tokens", 8]
    command = ["batch", tmp_path, "--prompt", "What is it?", "--output", output, *flags]
    for how, status in ((signal.SIGINT, 130), (signal.SIGKILL, -9)):
        size = output.stat().st_size if output.exists() else 0
        with subprocess.Popen([*APP, *map(str, command), "--max-batch", "1"], stderr=subprocess.PIPE) as process:
            until(lambda size=size: output.exists() and output.stat().st_size > size)
            process.send_signal(how)
            assert b"Traceback" not in process.communicate()[1] and process.returncode == status
    assert 2 <= run_json(*command)["resumed"] < 60
    assert names(output) == [f"{number}.png" for number in range(60)]
    reply = run_json("ask", "What is it?", "--attach", tmp_path / "2.png", *flags)
    assert {row["text"] for row in rows(output)[2::3]} == {reply["text"]}
