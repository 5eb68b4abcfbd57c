"""What a wait says of itself, by a clock that the test sets."""

from types import SimpleNamespace

import pytest

from cli import terminal
from models.conversation import Progress
from models.notes import Text
from models.tasks import pace
from models.tasks.pace import Pace, StagePaces, TaskProgress

STEP = Text("Watching")


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(pace, "time", clock)
    return clock


def left_at(clock, steps, times, done_before=0):
    found = []
    for done, clock.now in enumerate(times, start=done_before + 1):
        found.append(steps.at(done).seconds_left)
    return found


def test_the_start_up_and_an_earlier_run_are_left_out(clock):
    steps = Pace(STEP, 130, done_before=100)
    assert left_at(clock, steps, [60, 65, 70], done_before=100) == [None, pytest.approx(140), pytest.approx(135)]


def test_work_that_ends_in_bursts_has_a_steady_estimate(clock):
    times = [60 + 20 * burst + place for burst in range(3) for place in range(4)]
    found = left_at(clock, Pace(STEP, 40, at_once=4), times)
    assert found == [None] * 4 + [pytest.approx(5 * (40 - done)) for done in range(5, 13)]


def test_a_backend_that_answers_in_turn_gets_an_estimate_before_its_first_round_ends(clock):
    assert left_at(clock, Pace(STEP, 10, at_once=16), [3, 6, 9]) == [None, pytest.approx(24), pytest.approx(21)]


def test_each_stage_of_a_question_has_its_own_time_left(clock):
    paces = StagePaces()

    def text(seconds, *values):
        clock.now = seconds
        return paces.at(Progress(*values)).text

    assert text(0, "queue", 2) == "Waiting in the queue, at place 2"
    assert text(50, "encode", 1, 10) == "Encoding the frames: 10%"
    assert text(51, "prompt", 0, 900) == "Reading the prompt: 0%"
    assert text(54, "encode", 2, 10) == "Encoding the frames: 20%, about 0:32 left"
    assert text(90, "encode", 1, 10) == "Encoding the frames: 10%"  # another file


def test_a_log_names_each_step_as_it_begins(monkeypatch):
    lines = []
    monkeypatch.setattr(terminal, "err", SimpleNamespace(is_interactive=False, print=lines.append))
    with terminal.progress_bar() as show:
        for one in (TaskProgress(Text("Opening the files")), TaskProgress(STEP, 0, 4), TaskProgress(STEP, 1, 4)):
            show(one)
    assert lines == ["Opening the files", "Watching: 0%"]
