"""The operator's queue, with scans in it."""

import contextlib

from models.serving.answer import was_stopped
from tests.support.program import until
from tests.support.scripted import asked, reply_of
from tests.support.tab import Tab, Watcher, state


def test_waiting_scans_are_listed_keep_their_time_and_can_be_cancelled(serve, files, monkeypatch):
    watcher, server = Watcher(monkeypatch), serve()

    def rows():
        return server.http.post("/page/activity").json()["requests"]

    with contextlib.ExitStack() as stack:
        tabs = [stack.enter_context(Tab(server)) for _ in range(3)]
        for tab in tabs:
            tab.act("scan", files=[tab.upload(files["clip"])])
        until(lambda: server.state.manager.requests >= 2 and rows()[0]["cells"][3] >= "0:02")
        first, _, waiting = rows()
        assert first["cells"][1:3] == ["Scan", "Running"] and "1" in waiting["cells"][2]
        for answer in server.state.manager.admission.answers:
            answer.asked_at += 2  # as the next window's would be
        assert rows()[0]["cells"][3] >= first["cells"][3]

        server.http.post(f"/page/cancel/{waiting['id']}")
        assert state(tabs[2]) == "stopped" and "An operator cancelled" in tabs[2].look()["entries"][-1]
        watcher.allow()
        until(lambda: not rows())
        assert state(tabs[0]) == "finished"


def test_an_answer_that_an_operator_cancelled_reached_no_limit(start_manager):
    answer = asked(start_manager(), "slowly")
    until(lambda: answer.has_begun)
    answer.cancel("An operator cancelled this request.")
    assert was_stopped(reply_of(answer))
