"""No command replaces a file that is not its own, or leaves one half written."""

import errno
import json
import os
import subprocess
import sys
import tarfile

import pytest

from models.errors import UserError
from models.output import sealed
from models.tasks.scan import formats
from models.tasks.scan.timeline import Recording, Timeline, Window
from models.tasks.search import searcher
from models.tasks.search.results import Findings
from models.utils import scratch
from tests.support import clips
from tests.support.clips import SRT
from tests.support.program import ROOT, refused, run, run_json
from tests.support.watchman import Watchman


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
@pytest.mark.slow
def test_a_scan_replaces_only_its_own_output(scan, tmp_path, ending):
    (path := tmp_path / f"talk{ending}").write_text(SRT)
    assert "--overwrite" in scan("--output", path, how=refused)
    assert path.read_text() == SRT and not scan.server.asked
    scan("--output", path, "--overwrite")
    path.write_bytes(path.read_bytes().replace(b"\r\n", b"\n").replace(b"\n", b"\r\n"))
    scan("--output", path, "--prompt", "Again?")
    assert "yard" in path.read_text()
    path.write_text(path.read_text().replace("yard", "garden"))
    assert "--overwrite" in scan("--output", path, how=refused)


EDITS = {
    "a word": lambda text: text.replace("yard", "garden"),
    "a line break": lambda text: text.replace("empty yard", "empty\nyard"),
    "a line more": lambda text: text + "Checked by Ann\n",
    "a word, in an editor that trims": lambda text: text.replace("yard", "garden").rstrip() + "\n",
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("ending", formats.FORMATS)
def test_every_edit_in_every_format_is_refused(tmp_path, ending, edit):
    windows = [Window(start=0, end=2, still=False, timestamps=(1,), file="a.mp4", text="An empty yard.")]
    timeline = Timeline(duration=2, files=[Recording(file="a.mp4", index=0, start=0, end=2)], windows=windows)
    for _ in range(2):
        formats.save(timeline, bytes, formats.output_file(path := tmp_path / f"out{ending}", False))
    path.write_text(EDITS[edit](path.read_text()))
    with pytest.raises(UserError, match="--overwrite"):
        formats.output_file(path, False)
    assert not list(tmp_path.glob("*before*"))


@pytest.mark.parametrize("ending", [".csv", ".json"])
def test_a_search_replaces_its_own_output_but_not_an_edited_one_and_a_scan_neither(tmp_path, ending):
    for _ in range(2):
        searcher.save(Findings(), searcher.output_file(path := tmp_path / f"out{ending}", False))
    with pytest.raises(UserError, match="--overwrite"):
        formats.output_file(path, False)
    path.write_text(path.read_text().replace("[]", "[1]") + "mine" * (ending == ".csv"))
    with pytest.raises(UserError, match="--overwrite"):
        searcher.output_file(path, False)


def test_a_scan_does_not_replace_a_batchs_markdown(tmp_path):
    (path := tmp_path / "text.md").write_text(sealed("<!-- page 1 -->\n\nA lease.\n"))
    with pytest.raises(UserError, match="--overwrite"):
        formats.output_file(path, False)


@pytest.mark.parametrize("ending", [".srt", ".vtt"])
@pytest.mark.slow
def test_a_scans_subtitles_are_not_heard_and_the_users_are(scan, tmp_path, ending):
    scan("--output", tmp_path / f"talk{ending}")
    assert scan()["transcript"] == []
    (tmp_path / "talk.en.srt").write_text(SRT)
    assert [cue["text"] for cue in scan()["transcript"]] == ["Hello there.", "Mind the step."]


@pytest.mark.slow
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
