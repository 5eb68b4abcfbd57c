"""The plan's layers and each card's activity, without a browser."""

import re
from types import SimpleNamespace

import pynvml
import pytest

from models.hardware import utilization
from tests.support.program import until
from tests.support.scripted import asked
from webapp.page import plan_view
from webapp.page.html import templates_in

VIEW = templates_in("en", "")


@pytest.fixture
def driver(monkeypatch):
    """Stands in for NVML. The test gives each card's percentage, and a card that has none does not say."""
    percents = {}

    def rates(gpu):
        if gpu not in percents:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return SimpleNamespace(gpu=percents[gpu])

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2")
    monkeypatch.setattr(utilization, "_count", lambda: 3)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByIndex", int)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetUtilizationRates", rates)
    return percents


def test_the_glance_has_each_cards_layers_and_only_measured_activity(start_manager, script, driver):
    assert plan_view.glance(VIEW, start_manager()) == ""
    script.planned = True
    manager = start_manager(model=None, gpus="1,2", placement="balanced")
    idle = plan_view.glance(VIEW, manager)
    [(first, end), (start, last)] = re.findall(r"<span>(\d+)-(\d+)</span>", idle)
    assert (first, int(end) + 1, last) == ("0", int(start), "27") and "active" not in idle

    driver |= {0: 99, 2: 37}
    answer = asked(manager, "slowly")
    until(lambda: "37%" in plan_view.glance(VIEW, manager))
    assert re.findall(r'class="doing">(.*?)<', plan_view.in_use(VIEW, [manager])) == ["Writing", "Writing · 37% busy"]
    answer.cancel()
    until(lambda: plan_view.glance(VIEW, manager) == idle)
