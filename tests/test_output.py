"""No command replaces a file that is not its own, or leaves one half written."""

import errno
import json
import os
import subprocess
import sys
import tarfile

import pytest

from models.utils import scratch
from tests import clips
from tests.program import ROOT, refused, run, run_json
from tests.test_speech import SRT
from tests.watchman import Watchman


@pytest.fixture
def scan(tmp_path):
    video = clips.clip(tmp_path / "talk.mp4")
    with Watchman() as server:

        def scan(*words, how=run_json):
            return how("scan", video, *words, "--backend", server.url, "--data-dir", tmp_path / "data", here=True)

        scan.server, scan.video = server, video
        yield scan


@pytest.mark.parametrize(
    "ending",
    [".srt", ".csv", *(pytest.param(one, marks=pytest.mark.slow) for one in (".vtt", ".md", ".json", ".html"))],
)
def test_a_scan_replaces_only_its_own_output(scan, tmp_path, ending):
    (path := tmp_path / f"talk{ending}").write_text(SRT)
    assert "--overwrite" in scan("--output", path, how=refused)
    assert path.read_text() == SRT and not scan.server.asked
    scan("--output", path, "--overwrite")
    path.write_bytes(path.read_bytes().replace(b"\r\n", b"\n").replace(b"\n", b"\r\n"))
    scan("--output", path, "--prompt", "Again?")
    assert "yard" in path.read_text()
    if ending in (".srt", ".vtt", ".md", ".html"):
        path.write_text(path.read_text().replace("yard", "garden"))
        assert "--overwrite" in scan("--output", path, how=refused)


@pytest.mark.parametrize("ending", [".srt", ".vtt"])
def test_a_scans_subtitles_are_not_heard_and_the_users_are(scan, tmp_path, ending):
    scan("--output", tmp_path / f"talk{ending}")
    assert scan()["transcript"] == []
    (tmp_path / "talk.en.srt").write_text(SRT)
    assert [cue["text"] for cue in scan()["transcript"]] == ["Hello there.", "Mind the step."]


def test_a_full_disk_leaves_the_earlier_output_whole(scan, tmp_path, monkeypatch):
    def fill_up(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    scan("--output", path := tmp_path / "out.json")
    before, names = path.read_bytes(), os.listdir(tmp_path)
    monkeypatch.setattr(os, "fsync", fill_up)
    assert "No space left" in scan("--output", path, "--prompt", "Again?", how=refused)
    assert path.read_bytes() == before and os.listdir(tmp_path) == names and json.loads(before)


def test_a_backup_and_a_report_replace_only_their_own(admin, tmp_path):
    admin("users", "add", "ann", password="x")
    (notes := tmp_path / "notes.md").write_text("Mine")
    with tarfile.open(theirs := tmp_path / "theirs.tar", "w") as tar:
        tar.add(notes, "files/notes.md")
    for words in (["backup", notes], ["backup", theirs], ["doctor", "--report", notes]):
        before = words[-1].read_bytes()
        assert "--overwrite" in admin(*words, how=refused) and words[-1].read_bytes() == before
    admin("backup", theirs, "--overwrite")
    admin("backup", theirs)
    assert theirs.stat().st_mode & 0o077 == 0


def test_the_next_start_removes_what_a_killed_process_left_and_nothing_else(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    code = (
        "import os; from models.utils.scratch import Scratch; (s := Scratch()).path.joinpath('a').touch(); os.abort()"
    )
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, env=os.environ | {"TMPDIR": str(tmp_path)})
    (theirs := tmp_path / "shardchat-notes").mkdir()
    with scratch.Scratch() as in_use:
        assert len(os.listdir(tmp_path)) == 3
        run("usage", here=True)
        assert set(tmp_path.iterdir()) == {theirs, in_use}
