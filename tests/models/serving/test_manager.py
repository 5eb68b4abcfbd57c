"""Loading, switching, restarting and limits, against backends that need no model."""

import contextlib
from unittest import mock

import psutil
import pytest

from models import limits
from models.backends import local
from models.conversation import Delta, Progress, Request
from models.errors import UserError
from models.serving.manager import make_backend
from tests.support.harness import user
from tests.support.program import until
from tests.support.scripted import asked, reply_of


def begun(answer):
    """Its events, once the first text has come."""
    events = iter(answer)
    next(event for event in events if isinstance(event, Delta))
    return events


def test_a_request_during_the_load_sees_its_progress_and_is_then_answered(start_manager, script):
    script.may_load.clear()
    manager = start_manager(wait=False)
    until(lambda: manager.progress.stage == "load")
    events = iter(asked(manager, "Hi"))
    assert (next(events), manager.state, script.requests) == (Progress("load", 1, 2), "loading", [])
    script.may_load.set()
    assert list(events)[-1].text == "You said: Hi"


def test_a_switch_lets_running_answers_finish_and_gives_later_ones_to_the_new_model(start_manager, script):
    manager = start_manager()
    running = begun(asked(manager, "slowly"))
    switch = manager.apply(manager.settings.replace(model="second"))
    until(lambda: manager.state == "switching")
    later = asked(manager, "Hi")
    assert len(script.requests) == 1 and not script.backends[0].closed
    script.finish.set()
    assert reply_of(running).finish_reason == reply_of(later).finish_reason == "stop"
    switch.result(10)
    assert [(backend.model, backend.closed) for backend in script.backends] == [("first", True), ("second", False)]


def test_a_change_of_sampling_loads_nothing(start_manager, script):
    manager = start_manager()
    manager.apply(manager.settings.replace(temperature=1)).result(10)
    assert (manager.settings.temperature, len(script.backends)) == (1, 1)


@pytest.mark.parametrize("error", [UserError("No such model."), KeyError("no such model")])
def test_a_switch_that_fails_brings_the_previous_model_back(start_manager, script, error):
    manager = start_manager()
    script.unloadable["second"] = error
    with pytest.raises(UserError, match="o such model"):
        manager.apply(manager.settings.replace(model="second")).result(10)
    assert (manager.state, manager.model, manager.settings.model) == ("ready", "first", "first")


def test_with_no_model_requests_are_refused_with_the_reason(start_manager, script):
    script.unloadable["first"] = UserError("No such model.")
    manager = start_manager(wait=False)
    until(lambda: manager.state == "failed")
    with pytest.raises(UserError, match="No such model") as caught:
        reply_of(asked(manager, "Hi"))
    assert caught.value.code == "unavailable"


def test_an_idle_model_is_unloaded_and_comes_back_for_the_next_request(start_manager, script):
    manager = start_manager(idle_unload=0.005)
    until(lambda: manager.state == "unloaded")
    assert script.backends[0].closed
    assert reply_of(asked(manager, "Hi")).text == "You said: Hi" and len(script.backends) == 2


def test_the_time_limit_keeps_the_text_so_far_or_is_an_error_without_any(start_manager):
    manager = start_manager(time_limit=0.2)
    reply = reply_of(asked(manager, "slowly"))
    assert reply.finish_reason == "length" and reply.text and "time limit of 0.2 seconds" in reply.notes[0]
    with pytest.raises(UserError, match="time limit"):
        reply_of(asked(manager, "silently"))


def test_waiting_in_the_queue_does_not_count_against_the_time_limit(start_manager, script):
    manager = start_manager(time_limit=0.2)
    waiting = asked(manager, "queue")
    assert reply_of(asked(manager, "slowly")).finish_reason == "length", "by now the limit has gone by"
    script.finish.set()
    assert (reply_of(waiting).finish_reason, script.requests[0].messages[0].text) == ("stop", "queue")


def test_applying_the_same_settings_loads_nothing(start_manager, script):
    manager = start_manager()
    manager.apply(manager.settings.replace()).result(10)
    assert len(script.backends) == 1


@pytest.mark.parametrize("place", ["close", "submit", "observer", "watch"])
def test_the_manager_logs_an_error_of_any_kind_and_goes_on(start_manager, script, caplog, place):
    manager, broken = start_manager(), mock.Mock(side_effect=KeyError("unforeseen"))
    if place == "observer":
        manager.admission.observers.append(broken)
    else:
        setattr(*((manager.admission, "tick") if place == "watch" else (script.backends[0], place)), broken)
    with contextlib.suppress(UserError):
        reply_of(asked(manager, "Hi"))
    if place == "watch":
        until(lambda: broken.called)
        del manager.admission.tick
    manager.apply(manager.settings.replace(model="second")).result(10)
    assert reply_of(asked(manager, "Again")).text == "You said: Again" and "unforeseen" in caplog.text


def test_the_queue_is_bounded_and_leaving_frees_a_place(start_manager):
    manager = start_manager(max_batch=3, max_queue=2)
    answers = [begun(asked(manager, "slowly")) for _ in range(3 + 2)]
    with pytest.raises(UserError, match="queue is full") as caught:
        reply_of(asked(manager, "Hi"))
    assert caught.value.code == "busy"
    answers[0].close()
    until(lambda: manager.requests < len(answers))
    assert reply_of(asked(manager, "Hi")).text


def test_input_past_a_limit_never_reaches_the_backend(start_manager, script, files):
    manager = start_manager(max_attachments=1)
    for request, said in (
        (Request((user("x" * (limits.TEXT_CHARACTERS + 1)),)), "1000001 characters"),
        (Request((user("x"),) * (limits.MESSAGES + 1)), "2001 messages"),
        (Request((user(files["photo"], files["photo"]),)), "2 attachments"),
    ):
        with pytest.raises(UserError, match=said):
            reply_of(manager.submit(request))
    assert script.requests == []


def test_closing_refuses_those_who_wait_and_those_who_come_later(start_manager, script):
    script.may_load.clear()
    manager = start_manager(wait=False)
    until(lambda: manager.progress.stage == "load")
    script.unloadable["first"] = UserError("The server is shutting down.")
    waiting = asked(manager, "Hi")
    manager.close()
    for answer in (waiting, asked(manager, "Hi")):
        with pytest.raises(UserError, match="shutting down"):
            reply_of(answer)
    assert script.backends[0].closed


@pytest.mark.parametrize(
    ("trouble", "said"),
    [
        ("fault", "illegal memory access"),
        ("die", "ended"),
        ("fall silent", "hung for 2"),
        ("stick in a step", "hung for 1000"),
    ],
)
def test_a_worker_that_is_lost_is_replaced(start_manager, monkeypatch, trouble, said):
    monkeypatch.setattr(local, "WORKER", "tests.support.scripted_worker")
    manager = start_manager(make_backend, hang_timeout=2, gpus="cpu")
    first = int(reply_of(asked(manager, "Who are you?")).text)
    with pytest.raises(UserError, match=f"The model stopped: .*{said}"):
        reply_of(asked(manager, trouble))
    assert int(reply_of(asked(manager, "Who are you?")).text) != first
    assert (manager.state, manager.restarts, psutil.pid_exists(first)) == ("ready", 1, False)
