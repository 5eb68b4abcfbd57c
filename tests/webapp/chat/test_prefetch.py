"""The page has the model read the files in the message box before Send."""

import re
from dataclasses import replace

import pytest
from playwright.sync_api import expect

from models.serving.manager import make_backend
from models.utils.cache import PROVISIONAL, Cache
from tests.support import clips
from tests.support.program import EXACT, Server, until
from tests.support.scripted import InProcess
from tests.support.stand_in import StandIn
from tests.support.tab import Tab


def status(tab, *files, key="box", **fields):
    return re.sub(r"\s*<[^>]*>\s*", "", tab.post("prefetch", box_key=key, files=files, **fields).json()["html"])


def ready(tab, *files, **fields):
    return until(lambda: status(tab, *files, **fields) == "Ready")


def without_paths(request):
    """Its messages, but for the question's text."""
    *earlier, last = (one.convert(lambda file: [replace(file, path=None)]) for one in request.messages)
    return earlier, last.parts[:-1]


def test_the_prefetch_is_the_request_that_send_makes_and_counts_as_usage(serve, script, files, tmp_path, admin):
    (subtitles := tmp_path / "clip.srt").write_text("1\n00:00:01,000 --> 00:00:02,000\nGood morning\n")
    server = serve()
    with Tab(server) as tab:
        tab.ask("Hello", files=[tab.upload(files["photo"])])
        box, times = [tab.upload(files["clip"]), tab.upload(subtitles)], {"start": "0:01", "end": "0:04"}
        ready(tab, *box, range=times)
        tab.ask("Why?", files=box, box_key="box", **times)
        assert status(tab, *box, range=times) == "", "a word of the box that arrives after Send starts nothing"
    [prefetch], sent = script.prefetches, script.requests[-1]
    assert without_paths(prefetch) == without_paths(sent) and prefetch.attachments[-1].cues[0].text == "Good morning"
    assert sent.pauses_at_question and prefetch.sender.user == sent.sender.user
    assert prefetch.sender.draft in script.forgotten and not list(server.data.glob("uploads/*/*"))
    assert server.metric("shardchat_tokens_total", kind="prompt") > 100
    assert server.metric("shardchat_requests_total") == 2


def test_a_change_or_a_removal_ends_it_and_frees_its_caches(serve, script, files):
    script.may_prefetch.clear()
    with Tab(server := serve()) as tab:
        clip = tab.upload(files["clip"])
        until(lambda: status(tab, clip) == "Encoding the frames: 25%")
        status(tab, clip, generation={"temperature": 1})
        assert len(script.prefetches) == 1
        until(lambda: "25%" in status(tab, clip, range={"start": "2"}))
        first, second = (one.sender.draft for one in script.prefetches)
        assert script.forgotten == {first} and script.prefetches[1].attachments[0].selection.start == 2
        assert status(tab) == "" and script.forgotten == {first, second}
    assert len(list(server.data.glob("uploads/*/*"))) == 1


def test_send_half_way_waits_for_the_prefetch_unless_that_is_for_another_prompt(serve, script, files):
    with Tab(serve()) as tab:
        for key, changes in (("same", {}), ("other", {"start": "2"})):
            script.may_prefetch.clear()
            clip = tab.upload(files["clip"])
            until(lambda: "25%" in status(tab, clip, key=key))  # noqa: B023
            assert tab.ask("Why?", files=[clip], box_key=key, **changes)["text"].startswith("You said: Why?")
            assert script.may_prefetch.is_set() == (key == "same")


def test_a_user_has_two_and_only_of_their_own_files(serve, script, files):
    with Tab(server := serve()) as tab, Tab(server, browser="b") as other:
        ready(other, other.upload(files["photo"]))
        photo = tab.upload(files["photo"])
        for key in "123":
            ready(tab, photo, key=key)
        assert status(tab, photo, key="1") == "" and len(script.prefetches) == 4
        assert script.forgotten == {script.prefetches[1].sender.draft}
        assert status(other, photo, key="theirs") == "" and len(script.prefetches) == 4


def test_it_waits_while_the_model_answers_someone(serve, script, files):
    with Tab(server := serve()) as tab, Tab(server, browser="b") as other:
        other.act("send", text="slowly")
        until(lambda: "and on" in str(other.look()))
        clip = tab.upload(files["clip"])
        until(lambda: status(tab, clip) == "Waiting until the model is free")
        assert not script.prefetches and server.health()["requests"] == 1
        script.finish.set()
        ready(tab, clip)


@pytest.mark.parametrize("flags", [{"prefetch": "off"}, {"idle_unload": 0.001}])
def test_it_can_be_turned_off_and_loads_no_model(flags, serve, script, files):
    server = serve(wait=False, **flags)
    until(lambda: script.backends and server.health()["state"] == ("ready" if "prefetch" in flags else "unloaded"))
    with Tab(server) as tab:
        assert status(tab, tab.upload(files["clip"])) == ""
    assert not script.prefetches and len(script.backends) == 1


def test_another_server_is_sent_nothing_before_send(files, tmp_path):
    with (
        StandIn() as other,
        InProcess(tmp_path, make_backend, backend=other.url, backend_key="secret") as server,
        Tab(server) as tab,
    ):
        ready(tab, photo := tab.upload(files["photo"]))
        assert not other.streams
        assert tab.ask("Why?", files=[photo], box_key="box")["text"] == "Two words"


@pytest.mark.parametrize("is_used", [False, True])
def test_a_stored_result_goes_with_the_prefetch_unless_a_question_has_used_it(is_used, tmp_path):
    cache, scope = Cache(tmp_path / "cache"), PROVISIONAL + "1"
    cache.of("ada", "chat").put("earlier", "old")
    cache.of("ada", scope).put("words", "new")
    assert cache.of("ada", scope).get("old") == "earlier"
    if is_used:
        assert cache.of("ada", "chat").get("new") == "words"
    cache.forget({scope})
    assert [cache.of("ada").get(key) for key in ("old", "new")] == ["earlier", "words" if is_used else None]


@pytest.mark.slow
def test_on_four_cards_a_clip_is_read_before_send_and_gets_the_same_answer(person, checkpoint, rig, tmp_path):
    clip, answers = clips.clip(tmp_path / "clip.mp4", seconds=12, size=(336, 196)), {}
    flags = ["--model", checkpoint("qwen2-4"), *EXACT, "--gpus", "0,1,2,3", "--max-new-tokens", 12, "--max-batch", 2]
    for prefetch in ("auto", "off"):
        with Server(tmp_path / prefetch, *flags, "--prefetch", prefetch, env=rig("4x24GiB").env) as server:
            me = person(server.url)
            me.attach(clip)
            if prefetch == "auto":
                expect(me.page.locator(".prefetch")).to_have_text("Ready")
            me.box.press_sequentially("What happens?")
            me.box.press("Enter")
            answers[prefetch] = me.answer(1), server.metric("shardchat_tokens_total", kind="cached") > 900
            expect(me.page.locator(".prefetch")).to_have_count(0)
            me.page.goto("about:blank")
    assert answers["auto"] == (answers["off"][0], True) and not answers["off"][1]


def test_the_box_shows_the_progress_and_then_ready(serve, script, person, files):
    script.may_prefetch.clear()
    me = person(serve().url)
    shown = me.page.locator(".prefetch")
    me.attach(files["clip"])
    expect(shown).to_have_text("Encoding the frames: 25%")
    script.may_prefetch.set()
    expect(shown).to_have_text("Ready")
    me.set_range("0:01", "0:03")
    until(lambda: me.page.wait_for_timeout(50) or script.prefetches[-1].attachments[0].selection.end == 3)
    expect(shown).to_have_text("Ready")
    me.button("Remove file").click()
    expect(shown).to_have_count(0)
    until(lambda: me.page.wait_for_timeout(50) or script.forgotten == {one.sender.draft for one in script.prefetches})
