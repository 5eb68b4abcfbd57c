"""Calls of real helper processes: their results and errors, their time limits, and their ends."""

import contextlib
import errno
import subprocess
import sys
import threading
import time

import psutil
import pytest

from models.errors import UserError
from models.process import DiedError, FailedError, Helper, HelperPool, HungError, SmallModel
from models.utils.slots import CancelledError
from tests.support.program import is_gone, until

FUNCTIONS = """
import os, time
from models.errors import UserError
from models.process import report_to_parent

def pid():
    print("A library prints this.")
    return os.getpid()

def words():
    report_to_parent("begun")
    yield from ["end", "result", None]

def refuse():
    raise UserError("No {thing}.", "busy", thing="room")

def fail(*_):
    open("/no/such/file")

def die(*_):
    os._exit(1)

def hang(*_):
    report_to_parent(os.getpid())
    time.sleep(60)
"""


@pytest.fixture(autouse=True)
def modules(tmp_path, monkeypatch):
    (tmp_path / "functions.py").write_text(FUNCTIONS)
    (tmp_path / "broken.py").write_text("import no_such_library")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))


@pytest.fixture
def pool():
    with contextlib.closing(HelperPool("functions", kept=1, idle_seconds=0.5)) as pool:
        yield pool


def call(pool, function, timeout=30, **options):
    return list(pool.stream(function, timeout=timeout, **options))


def test_results_reports_and_errors_cross_and_the_helper_serves_on(pool):
    first, reports = call(pool, "pid"), []
    assert call(pool, "words", on_report=reports.append) == ["end", "result", None] and reports == ["begun"]
    with pytest.raises(UserError, match="No room") as refusal:
        call(pool, "refuse")
    with pytest.raises(FailedError) as failure:
        call(pool, "fail")
    assert refusal.value.code == "busy"
    assert failure.value.errno == errno.ENOENT and "in fail" in failure.value.__notes__[0]
    assert call(pool, "pid") == first


def test_a_helper_that_dies_hangs_or_is_cancelled_is_replaced(pool):
    pids, cancelled = [], threading.Event()
    with pytest.raises(DiedError):
        call(pool, "die")
    with pytest.raises(HungError):
        call(pool, "hang", timeout=0.5, on_report=pids.append)
    with pytest.raises(CancelledError):
        call(pool, "hang", cancelled=cancelled, on_report=lambda pid: pids.append(pid) or cancelled.set())
    assert len(set(pids)) == 2 and not any(map(psutil.pid_exists, pids))


def test_spare_helpers_serve_the_next_calls_and_end_later(pool):
    def two_at_once():
        streams = [pool.stream("pid", timeout=30) for _ in range(2)]
        pids = {next(stream) for stream in streams}
        assert [list(stream) for stream in streams] == [[], []]
        return pids

    pids = two_at_once()
    assert len(pids) == 2 and two_at_once() == pids
    until(lambda: sum(map(psutil.pid_exists, pids)) == 1, 10)
    assert call(pool, "pid")[0] in pids


def test_closing_a_pool_cancels_its_calls(pool):
    with pytest.raises(CancelledError):
        call(pool, "hang", on_report=lambda _: pool.close())
    with pytest.raises(CancelledError):
        call(pool, "pid")


def test_a_broken_installation_is_said_each_time():
    with contextlib.closing(SmallModel("broken", "Whisper")) as model:
        for _ in range(2):
            with pytest.raises(UserError, match=r"tiny failed \(No module named 'no_such_library'\)"):
                model.call("transcribe", "tiny", hang_timeout=30)


def test_an_idle_helper_ends_cleanly_when_its_parent_hangs_up():
    helper = Helper("functions", {})
    helper.call("pid", timeout=30)
    began = time.monotonic()
    helper.close(timeout=30)
    assert helper.process.returncode == 0 and time.monotonic() - began < 4


def test_a_busy_helper_ends_with_a_parent_that_is_killed():
    code = "from models.process import *; Helper('functions', {}).call('hang', timeout=60, on_report=print)"
    with subprocess.Popen([sys.executable, "-u", "-c", code], stdout=subprocess.PIPE) as parent:
        helper = psutil.Process(int(parent.stdout.readline()))
        parent.kill()
    until(lambda: is_gone(helper), 4)
