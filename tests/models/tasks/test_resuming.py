"""What a scan or a batch reuses, and what it asks for again."""

import contextlib
import json
import os
import shutil
import threading
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from models.backends.fetching import planned_fingerprint
from models.conversation import Attachment
from models.errors import UserError
from models.media.frames import pictures
from models.media.loader import MediaLoader
from models.settings import Settings
from models.tasks import asker
from models.tasks.batch.batch import Batch
from models.tasks.scan.windows import WindowQueue
from tests.support import camera, clips
from tests.support.batches import BOTH, rows
from tests.support.harness import running
from tests.support.program import run
from tests.support.released import DATA
from tests.support.watchman import Watchman

RELEASED = DATA / "format2"


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(asker, "RETRY_PAUSES", ())
    Path("photos").mkdir()
    for number in (1, 2):
        clips.photo(Path(f"photos/{number}.png"), number)
    with Watchman() as server:

        def asked_by(*words, status=0):
            before = len(server.asked)
            server.result = run(*words, "--backend", server.url, "--data-dir", "data", "--json", here=True)
            assert server.result.returncode == status, server.result.stderr
            return len(server.asked) - before

        server.asked_by = asked_by
        server.batch = lambda name, *words, **how: asked_by(
            "batch", "photos", "--prompt", "What?", "--output", name, *words, **how
        )
        yield server


@BOTH
def test_a_file_that_is_replaced_is_asked_about_again_and_one_that_is_touched_is_not(server, name):
    assert server.batch(name, "--captions") == 2
    os.utime("photos/2.png")
    status = os.stat("photos/1.png")
    clips.Image.new("RGB", (100, 100), "grey").save("photos/1.png")
    with clips.Image.open("photos/1.png") as picture:
        picture.paste("red", (0, 0, 10, 10))
        picture.save("photos/1.png")
    os.utime("photos/1.png", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert (server.batch(name, "--captions"), server.batch(name)) == (1, 0)
    assert [(Path(row["file"]).name, "red" in row["text"]) for row in rows(name)] == [("1.png", True), ("2.png", False)]
    assert "red" in Path("photos/1.txt").read_text()
    assert rows(name.replace(".", ".before-1."))[0]["fingerprint"] != rows(name)[0]["fingerprint"]


@BOTH
def test_no_answer_leaves_an_output_without_a_copy(server, name):
    def batch(word, *more):
        Path("list.jsonl").write_text("".join(json.dumps({"prompt": f"{word} {n}?"}) + "\n" for n in range(3)))
        before = Path(name).read_bytes() if Path(name).exists() else b""
        server.asked_by("batch", "list.jsonl", "--output", name, *more)
        return before

    batch("Why")
    kept = [batch("How"), batch("How", "--system", "Be brief.", "--overwrite")]
    assert "out.before-2" in json.loads(server.result.stdout)["notes"][-1]
    batch("How", "--system", "Be brief.")
    assert [path.read_bytes() for path in sorted(Path().glob("out.before-*"))] == kept


def test_rows_behind_a_stray_quotation_mark_are_kept_in_a_copy(server):
    Path("out.csv").write_text(typed := 'file,text,finish_reason,error\n/a.png,"Mine,stop,\n/b.png,Mine too,stop,\n')
    server.batch("out.csv")
    assert Path("out.before-1.csv").read_text() == typed


def test_two_outputs_that_were_joined_give_the_answer_and_not_the_failure(server):
    server.budget = 0
    server.batch("failed.jsonl", status=1)
    server.budget = 9
    server.batch("out.jsonl")
    answered = rows()
    Path("out.jsonl").write_text(Path("failed.jsonl").read_text() + Path("out.jsonl").read_text())
    assert server.batch("out.jsonl") == 0 and rows() == answered


def test_an_edit_and_a_picture_that_are_saved_while_a_batch_runs_are_noticed(server, monkeypatch):
    store, original = Batch._keep, Path("photos/1.png").read_bytes()

    def meanwhile(*arguments):
        clips.photo(Path("photos/1.png"), 7)
        Path("out.jsonl").write_text(Path("out.jsonl").read_text().replace("yard", "garden"))
        return store(*arguments)

    Path("photos/1.png").unlink()
    server.batch("out.jsonl")
    Path("photos/1.png").write_bytes(original)
    with monkeypatch.context() as patch:
        patch.setattr(Batch, "_keep", meanwhile)
        server.batch("out.jsonl")
    assert "garden" in Path("out.before-1.jsonl").read_text()
    Path("photos/1.png").write_bytes(original)
    assert server.batch("out.jsonl") == 1


@pytest.mark.parametrize("replace", [shutil.copyfile, os.replace])
@pytest.mark.slow
def test_a_video_that_is_replaced_during_its_scan_leaves_no_answer_under_the_old_one(server, monkeypatch, replace):
    video = camera.film(Path("a.mp4"), 4, [], size=(160, 90), clock=0)
    camera.film(Path("red.mp4"), 4, [camera.Event(0, seconds=4)], size=(160, 90), clock=0)
    shutil.copy(video, "kept.mp4")
    run_scan = WindowQueue.run
    with monkeypatch.context() as patch:
        patch.setattr(WindowQueue, "run", lambda *arguments: (replace("red.mp4", video), run_scan(*arguments)))
        assert server.asked_by("scan", video, status=2) == 0
    assert "was changed while it was being read" in server.result.stderr + server.result.stdout
    assert server.asked_by("scan", "kept.mp4") and "Something red" not in server.result.stdout


def test_a_video_that_is_touched_linked_or_added_to_is_still_read_but_not_one_edited_in_place(tmp_path):
    with contextlib.closing(MediaLoader(Settings())) as loader:
        media = loader.open(0, Attachment(video := clips.clip(tmp_path / "a.mp4"), "a.mp4"), threading.Event())
        os.utime(video)
        os.link(video, tmp_path / "b.mp4")
        for more in (b"", b"\0\0\0\x08free", b"\0\0\0\x08free"):
            with video.open("ab") as file:
                file.write(more)
            assert len(list(pictures(loader, media, [0, 1], 999, threading.Event()))) == 2
        status = video.stat()
        video.write_bytes(video.read_bytes().replace(b"Lavf", b"Lavg"))
        os.utime(video, ns=(status.st_atime_ns, status.st_mtime_ns))
        with pytest.raises(UserError, match="was changed"):
            next(pictures(loader, media, [0], 999, threading.Event()))


def test_a_damaged_cache_is_a_note_of_the_scan_that_finds_it(server):
    server.asked_by("scan", video := clips.clip(Path("a.mp4"), 0.3))
    Path("data/cache/cache.db").write_bytes(b"junk" * 999)
    assert server.asked_by("scan", video) and "was damaged" in json.loads(server.result.stdout)["notes"][-1]
    assert server.asked_by("scan", video) == 0 and "was damaged" not in server.result.stdout


def test_new_subtitles_change_a_video(server):
    clips.clip(Path("photos/a.mp4"))
    server.batch("out.jsonl")
    Path("photos/a.srt").write_text("1\n00:00:00,500 --> 00:00:01,500\nHello.\n")
    assert server.batch("out.jsonl") == 1 and rows()[-1]["transcript"][0]["text"] == "Hello."


@pytest.mark.slow
def test_another_model_under_the_same_name_is_asked_again(server):
    video = clips.clip(Path("a.mp4"))
    assert server.batch("out.jsonl") == 2 and (asked := server.asked_by("scan", video))
    assert server.batch("out.jsonl") == server.asked_by("scan", video) == 0
    earlier, server.card = Path("out.jsonl").read_bytes(), server.card | {"root": "/runs/later"}
    assert (server.batch("out.jsonl"), server.asked_by("scan", video), len(rows())) == (2, asked, 2)
    assert Path("out.before-1.jsonl").read_bytes() == earlier


def test_the_fingerprint_follows_the_weights_and_the_precision_and_not_the_path(checkpoint, tmp_path):
    def fingerprint(folder, **options):
        return planned_fingerprint(Settings(**{"model": str(folder), "gpus": "cpu", "dtype": "float32"} | options))

    with running(folder := checkpoint("qwen2-2"), gpus="cpu") as model:
        loaded = model.plan.fingerprint
    copy = shutil.copytree(folder, tmp_path / "copy", copy_function=shutil.copy)
    assert loaded == fingerprint(copy) != fingerprint(copy, quantize="8bit")
    weights = load_file(copy / "model.safetensors")
    save_file(weights | {min(weights): weights[min(weights)] + 1}, copy / "new", {"format": "pt"})
    (copy / "new").replace(copy / "model.safetensors")
    assert fingerprint(copy) != loaded


@pytest.mark.slow
def test_what_the_time_limit_cut_off_is_asked_again(server):
    video, server.stalls = clips.clip(Path("a.mp4"), 0.3), True
    server.batch("out.jsonl", "--time-limit", 2, status=1)
    assert all("time limit" in row["error"] for row in rows())
    server.asked_by("scan", video, "--time-limit", 2)
    found = json.loads(server.result.stdout)
    assert found["windows"][0]["text"] == "Half" and "cut off" in found["notes"][-1]
    server.stalls = False
    assert server.batch("out.jsonl") == 2 and server.asked_by("scan", video)
    assert "Half" not in server.result.stdout


def test_a_limit_that_is_given_holds_though_it_is_the_default(server):
    video = clips.clip(Path("a.mp4"), 0.3)
    for words, tokens in (([], 128), (["--max-new-tokens", 1024], 1024)):
        server.asked_by("scan", video, *words)
        assert server.bodies[-1]["max_tokens"] == json.loads(server.result.stdout)["run"]["max_new_tokens"] == tokens


def test_another_question_is_refused_without_the_hidden_file_too(server):
    server.batch("out.csv")
    Path(".out.csv.shardchat").unlink()
    server.batch("out.csv", "--prompt", "Why?", status=2)
    assert server.batch("out.csv", "--prompt", "Why?", "--overwrite") == 2 == len(rows("out.csv"))
    Path("mine.csv").write_text("a,b\n1,2\n")
    server.batch("mine.csv", status=2)
    assert server.batch("mine.csv", "--overwrite") == 2 and "a" not in rows("mine.csv")[0]


@pytest.mark.parametrize("name", ["answers.jsonl", "answers.csv"])
def test_the_output_of_the_last_release_resumes(server, name, tmp_path):
    for file in (name, f".{name}.shardchat"):
        Path(file).write_bytes((RELEASED / file).read_bytes().replace(b"/photos", bytes(tmp_path / "photos")))
    before = rows(name)
    assert server.batch(name) == 0 and rows(name) == before
    clips.photo(Path("photos/0.png"))
    assert server.batch(name) == 1
    assert [{key: row[key] for key in before[0]} for row in rows(name)[1:]] == before
