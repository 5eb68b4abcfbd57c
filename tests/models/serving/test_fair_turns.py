"""Fair turns where the manager gives them, which is before another server, and the sharing out of card time."""

import contextlib

import pytest

from models.backends.base import Backend
from models.conversation import Delta, Progress, Request, Sender
from models.errors import UserError
from models.results import Reply
from models.serving import admission
from models.serving.answer import UsageTimer
from models.serving.manager import Manager
from models.settings import Settings
from tests.support.harness import running, user
from tests.support.program import until
from tests.support.stand_in import StandIn


class FirstComeFirstServed(Backend):
    """Answers one request at a time, until the test finishes it."""

    def start(self, report):
        self.queue = []

    def submit(self, request, sink):
        sink(Progress("prompt"))
        self.queue.append(entry := (request, sink))
        if len(self.queue) == 1:
            sink(Delta("Yes"))
        return lambda: self.finish(entry, "cancelled")

    def finish(self, entry, reason="stop"):
        was_first = entry is self.queue[0]
        self.queue.remove(entry)
        if was_first and self.queue:
            self.queue[0][1](Delta("Yes"))
        entry[1](Reply(text="Yes", finish_reason=reason))
        return entry[0].messages[0].text

    def close(self):
        pass


@contextlib.contextmanager
def managing(**flags):
    settings = Settings(backend="http://127.0.0.1:9/v1", **flags)  # the backend above never connects
    with contextlib.closing(Manager(settings, lambda settings, _: FirstComeFirstServed(settings))) as manager:
        manager.apply(settings).result(10)
        yield manager


def ask(manager, text):
    """The first letter is the user, and "s" is a scan."""
    return manager.submit(Request((user(text),), low_priority=text[0] == "s", sender=Sender(user=text[0])))


def finish_next(manager):
    return manager.backend.finish(until(lambda: manager.backend.queue, 10)[0])


def test_what_the_batch_cannot_hold_goes_in_turn_from_the_places_shown():
    with managing(max_batch=1, max_queue=4) as manager:
        answers = {text: ask(manager, text) for text in ("a1", "s1", "a2", "a3", "a4", "a5", "b1")}
        with pytest.raises(UserError, match="queue is full"):
            list(answers.pop("a5"))
        by_place = sorted(answers, key=lambda text: answers[text].place)
        assert [answers[text].place for text in by_place] == list(range(6))
        assert [finish_next(manager) for _ in answers] == by_place == ["a1", "b1", "a2", "a3", "a4", "s1"]


def test_requests_that_have_not_begun_at_a_server_of_unknown_batch_make_way(monkeypatch):
    monkeypatch.setattr(admission, "STUCK_SECONDS", 0)
    with managing() as manager:
        flood = [ask(manager, f"a{number}") for number in range(39)]
        assert len(manager.backend.queue) == 39
        ask(manager, "b")
        until(lambda: len(manager.backend.queue) == 3, 10)
        assert [finish_next(manager) for _ in range(3)] == ["a0", "a1", "b"]
        until(lambda: len(manager.backend.queue) == 37, 10)
        assert [finish_next(manager) for _ in range(37)] == [f"a{number}" for number in range(2, 39)]
        assert {list(answer)[-1].finish_reason for answer in flood} == {"stop"}


def test_a_request_that_is_taken_back_hangs_up_on_the_server_and_is_sent_again(monkeypatch):
    monkeypatch.setattr(admission, "STUCK_SECONDS", 0)
    with StandIn() as server:
        settings = Settings(backend=server.url, backend_key="secret")
        with contextlib.closing(Manager(settings)) as manager:
            manager.apply(settings).result(30)
            *_, second = (manager.submit(Request((user("hang"),), sender=Sender(user="a"))) for _ in range(2))
            until(lambda: len(server.streams) == 2, 30)
            other = manager.submit(Request((user("hang"),), sender=Sender(user="b")))
            until(lambda: server.hung_up.is_set() and second.place == 1 and len(server.streams) == 3, 30)
            other.cancel()
            until(lambda: len(server.streams) == 4, 30)
            assert not second.ended.is_set()


def test_time_in_a_batch_is_shared_out_and_waiting_is_free(monkeypatch):
    times = iter([0, 0, 2, 2, 8, 9, 9])
    monkeypatch.setattr("models.serving.answer.time", type("Time", (), {"monotonic": lambda: next(times)}))
    clock = UsageTimer()
    clock.set("a", "decode")
    clock.set("b", "prefill")
    clock.set("c", "waiting")
    assert [clock.finish(one) for one in "abc"] == [2 + 3, 3 + 1, 0]


@pytest.mark.slow
def test_the_engine_takes_users_in_turn_and_refuses_only_the_one_who_filled_the_queue(checkpoint):
    with running(checkpoint("qwen2-4"), gpus="cpu", max_batch=1, max_queue=3) as model:
        with model.held(6):
            numbers = []
            for name in "aaaaab":
                numbers.append(model.submit(user("Hi"), tokens=3, request={"sender": Sender(user=name)}))
                until(lambda: model.engine.inbox.qsize() == len(numbers))
        with pytest.raises(UserError, match="queue is full"):
            model.result(numbers[4])
        model.result(numbers[3])
        assert [number for number, event in model.log if isinstance(event, Reply)] == [0, 5, 1, 2, 3]
