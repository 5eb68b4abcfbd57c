"""A file is hashed and probed once, and a request goes to its backend once."""

import contextlib
import copy
import os
import shutil
from collections import Counter
from dataclasses import replace

import pytest

from models.backends import remote
from models.conversation import Attachment, Progress, Request, question
from models.errors import UserError
from models.media import versions
from models.media.fit import words
from models.media.loader import MediaLoader
from models.serving.manager import Manager
from models.settings import Settings
from tests.support import clips, index_model, pdfs
from tests.support.program import asking, part, until
from tests.support.scripted import InProcess, Scripted
from tests.support.tab import Tab
from tests.support.watchman import Watchman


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


@pytest.fixture
def remote_manager(counts, monkeypatch):
    """Gives a manager and its other server. The requests that its backend is handed, and its fits, are counted too."""
    submit = remote.RemoteBackend.submit
    fit = remote.fit
    monkeypatch.setattr(remote.RemoteBackend, "submit", lambda *given: counts.update(["submit"]) or submit(*given))
    monkeypatch.setattr(remote, "fit", lambda *given: counts.update(["fit"]) or fit(*given))
    with Watchman() as server, contextlib.closing(Manager(Settings(backend=server.url, context=4096))) as manager:
        manager.apply(manager.settings).result()
        yield manager, server


@pytest.fixture(scope="module")
def yard(tmp_path_factory):
    """A video in which even frames miss the one event."""
    return index_model.film(tmp_path_factory.mktemp("yard") / "yard.mp4", 120, red=13.1)


@pytest.fixture
def talk(yard, tmp_path):
    """A nearly still video with more words than a context holds."""
    cues = (f"{n}\n00:01:{n // 20:02},{n % 20:03} --> 00:01:59,000\nThis is sentence {n}.\n" for n in range(900))
    (tmp_path / "talk.srt").write_text("\n".join(cues))
    return shutil.copy(yard, tmp_path / "talk.mp4")


def shows_the_event(reply):
    return any(13.1 <= time < 15.1 for time in reply.media[0].timestamps)


def about(path, text="What happens?"):
    return Request((question(text, [Attachment(path, path.name)]),))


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


def test_a_request_is_sent_and_fitted_once_and_only_what_does_not_fit_is_scored(
    remote_manager, counts, files, yard, tmp_path
):
    manager, _ = remote_manager

    def ask(path, text="What happens?"):
        counts.clear()
        *_, reply = manager.submit(about(path, text))
        assert [counts[step] for step in ("submit", "fit", "hash", "probe")] == [1, 1, 1, 1]
        return reply

    ask(files["clip"])
    assert not counts["changes"] and not counts["is_busy"]
    assert shows_the_event(ask(yard)) and counts["changes"] == 1
    ask(pdfs.pdf(tmp_path / "leaf.pdf", 1))
    assert not counts["pdf_texts"]
    book = pdfs.pdf(tmp_path / "book.pdf", 40, texts=["Zebras." if page == 30 else "Filler." for page in range(1, 41)])
    assert 30 in [shown.page for shown in ask(book, "Where are zebras?").media] and counts["pdf_texts"] == 1


def test_words_are_shortened_before_they_are_sent_or_else_when_another_server_refuses_them(
    remote_manager, counts, talk, monkeypatch
):
    manager, server = remote_manager

    def cues_given():
        counts.clear()
        *_, reply = manager.submit(about(talk))
        last = reply.transcript[-1].text
        assert counts["submit"] == 1 and f"{last}\n(The words from" in server.asked[-1][0]
        assert reply.notes[0].code == "words_left_out"
        return len(reply.transcript)

    usual = cues_given()
    assert counts["fit"] == counts["changes"] == 1
    monkeypatch.setattr(words, "MOST_COUNTED_SHARE", 0.4)
    fewer = cues_given()
    assert counts["fit"] == 1
    server.context = len(server.asked[-1][0]) - 1
    assert 0 < cues_given() < fewer < usual


@pytest.mark.slow
def test_the_worker_has_the_server_score_a_video_and_outlasts_a_cancelled_pass(checkpoint, counts, yard, talk):
    settings = Settings(model=str(checkpoint("qwen2-2")), gpus="cpu", context=4096)
    with contextlib.closing(Manager(settings)) as manager:
        manager.apply(settings).result()
        brief = settings.generation.replace(max_new_tokens=1)
        for event in (answer := manager.submit(replace(about(yard), generation=brief))):
            if isinstance(event, Progress) and event.stage == "change":
                answer.cancel()
        assert event.finish_reason == "cancelled"
        *_, reply = manager.submit(replace(about(talk), generation=brief))
        assert shows_the_event(reply) and 0 < len(reply.transcript) < 900
