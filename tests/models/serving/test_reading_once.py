"""A file is hashed and probed once, and a request goes to its backend once."""

import contextlib
import copy
import os
import shutil
from collections import Counter
from dataclasses import replace

import pytest

from models.conversation import Attachment, Request, question
from models.errors import UserError
from models.media import versions
from models.media.loader import MediaLoader
from models.serving.manager import Manager
from models.settings import Settings
from tests.support import clips, pdfs
from tests.support.program import asking, part, until
from tests.support.scripted import InProcess, Scripted
from tests.support.tab import Tab


@pytest.fixture
def counts(monkeypatch):
    """Counts the hashes, and each of the decoders' tasks, in all of this process's loaders."""
    counted = Counter()
    digest = versions._digest
    call = MediaLoader._call
    monkeypatch.setattr(versions, "_digest", lambda *given: counted.update(["hash"]) or digest(*given))
    monkeypatch.setattr(MediaLoader, "_call", lambda *given: counted.update([given[1]]) or call(*given))
    return counted


@pytest.fixture
def like_a_worker(script):
    """Makes backends that have a loader of their own, and get a copy of each request's messages."""

    class Apart(Scripted):
        def _answer(self, request, *rest):
            return super()._answer(replace(request, messages=copy.deepcopy(request.messages)), *rest)

    with contextlib.closing(MediaLoader(Settings())) as loader:
        yield lambda settings, _: Apart(settings, script, loader)


def about(path):
    return Request((question("What happens?", [Attachment(path, path.name)]),))


def test_the_page_and_the_api_hash_and_probe_each_file_once(like_a_worker, counts, files, tmp_path):
    book = pdfs.pdf(tmp_path / "book.pdf")
    loud = clips.with_sound(tmp_path / "loud.mp4", 0 * clips.hiss(2))
    with InProcess(tmp_path / "data", like_a_worker) as server, Tab(server) as tab:
        tab.ask("What?", files=[tab.upload(path) for path in (files["clip"], files["photo"], book)])
        assert tab.ask("And here?", start="1", end="2")["reply"]["media"]
        assert (counts["hash"], counts["probe"]) == (3, 3)
        counts.clear()
        assert len(server.chat(asking("What?", part(loud, "video"), part(files["photo"]))).media) == 2
        assert (counts["hash"], counts["probe"]) == (2, 2)


def test_a_file_that_changes_while_its_request_waits_is_refused_unless_it_only_grew(like_a_worker, script, tmp_path):
    paths = [shutil.copy(clips.clip(tmp_path / "first.ts", 2), tmp_path / name) for name in ("a.ts", "b.ts", "c.ts")]
    script.may_load.clear()
    with contextlib.closing(Manager(Settings(), like_a_worker)) as manager:
        manager.apply(manager.settings)
        answers = [manager.submit(about(path)) for path in paths]
        until(lambda: len([*manager.admission._ready]) == 3)
        assert {answer.stage for answer in answers} <= {"start", "load"}
        longer = clips.clip(tmp_path / "longer.ts", 4).read_bytes()
        paths[0].write_bytes(longer[::-1])
        paths[1].write_bytes(paths[1].read_bytes() + longer)
        os.link(paths[2], tmp_path / "link.ts")
        script.may_load.set()
        with pytest.raises(UserError, match=r"'a\.ts' cannot be used: it was changed"):
            list(answers[0])
        grown, linked = (list(answer)[-1].media[0].timestamps for answer in answers[1:])
        assert grown == linked and max(grown) < 2
        *_, later = manager.submit(about(paths[1]))
        assert max(later.media[0].timestamps) > 5
