"""CUDA graphs: what they save, and how the engine goes on without them."""

import contextlib
import shutil

import pytest
import torch

from models.backends import local
from models.engine import graphs
from models.settings import Settings
from tests.support import stock
from tests.support.checkpoints import edit_config
from tests.support.comparing import watch_batches
from tests.support.harness import running, user
from tests.support.program import EXACT, run_json

QUESTION = user("Go on.")


def why_not(plan):
    [note] = [note for note in plan.notes if "without CUDA graphs" in note]
    assert not plan.graphs
    return note


def test_a_step_costs_a_few_launches_a_layer_and_one_wait(checkpoint, rig):
    machine = rig("2x24GiB").attach()
    with running(checkpoint("qwen2"), max_batch=4) as model:
        counts, decode = [], model.runner.decode
        model.runner.decode = lambda batch: counts.append((machine.launches, machine.host_syncs)) or decode(batch)
        model.ask_together(*(user(f"{n}?") for n in range(4)), tokens=4)
    launches, waits = (later - earlier for earlier, later in zip(*counts[-2:], strict=True))
    assert launches <= 8 * (3 + 4) + 25 and waits == 1  # in each layer: a replay, a write, the rows, and their joining


def test_where_capture_fails_the_plain_path_serves(checkpoint, rig):
    rig("2x24GiB", graphs=False).attach()
    with running(checkpoint("qwen2-4")) as model:
        assert model.ask(QUESTION).ids == stock.answer(checkpoint("qwen2-4"), [QUESTION], [], 12)[1]
    assert "capturing them failed (CUDA error: operation not supported" in why_not(model.plan)


def test_a_wait_in_the_middle_of_a_capture_leaves_the_cards_usable(checkpoint, rig, monkeypatch):
    machine = rig("2x24GiB").attach()
    silu = torch.nn.functional.silu
    monkeypatch.setattr("torch.nn.functional.silu", lambda x, **_: silu(x) if x.device.index == 0 or x.any() else x)
    with running(checkpoint("qwen2-4")) as model:
        assert torch.cuda.current_stream(1) == torch.cuda.default_stream(1)
        assert model.ask(QUESTION).ids == stock.answer(checkpoint("qwen2-4"), [QUESTION], [], 12)[1]
    assert "not permitted when stream is capturing" in why_not(model.plan) and machine.races == 0


def test_graphs_that_replay_wrongly_are_found_out(checkpoint, rig, monkeypatch):
    rig("2x24GiB").attach()
    cross = graphs._cross  # the second card keeps stale rotary tables
    monkeypatch.setattr(graphs, "_cross", lambda *args: cross(*args) if args[1].shape[-1] == 64 else None)
    with running(checkpoint("qwen2-4")) as model:
        assert model.ask(QUESTION).ids == stock.answer(checkpoint("qwen2-4"), [QUESTION], [], 12)[1]
    assert "another result than the plain path" in why_not(model.plan)


@pytest.mark.parametrize(("trouble", "said"), [("die", "process ended"), ("fault", "illegal memory"), ("hang", "hung")])
def test_a_worker_lost_in_capture_is_followed_by_one_without_graphs(trouble, said, monkeypatch):
    monkeypatch.setattr(local, "WORKER", "tests.support.scripted_worker")
    monkeypatch.setitem(local.TRIAL_TIMEOUT, "capture", 0.01)
    with contextlib.closing(local.LocalBackend(Settings(gpus="cpu", model=f"{trouble} in capture"))) as backend:
        backend.start(lambda progress: None)
        assert said in why_not(backend.plan) and backend.notes == backend.plan.notes


@pytest.mark.slow
def test_a_capture_that_crashes_the_real_worker_costs_only_the_graphs(checkpoint, rig, tmp_path):
    env = rig("2x24GiB").env
    simulator = env["PYTHONPATH"].split(":")[0]
    shutil.copytree(simulator, site := tmp_path / "site")
    source = site / "virtual_cuda/graphs.py"
    source.write_text(source.read_text().replace('self.state = "ready"', '__import__("os").abort()'))
    env["PYTHONPATH"] = env["PYTHONPATH"].replace(simulator, str(site))
    reply = run_json("ask", "Go on.", "--model", checkpoint("qwen2-4"), *EXACT, "--max-new-tokens", 4, env=env)
    assert reply["completion_tokens"] == 4 and any("while they were being captured" in note for note in reply["notes"])


def test_8_bit_is_captured_and_batched_on_the_plain_path_too(checkpoint, rig):
    machine = rig("2x24GiB").attach()
    with running(checkpoint("qwen2-4"), quantize="8bit", dtype="float16", max_batch=2) as model:
        sizes = watch_batches(model)
        model.ask_together(user("One?"), user("Two?"), tokens=3)
    assert model.plan.graphs and 2 in sizes and machine.graph_kernels


def test_dynamic_rope_is_not_captured(checkpoint, rig, tmp_path):
    rig("24GiB").attach()
    folder = shutil.copytree(checkpoint("text-llama"), tmp_path / "dynamic")
    edit_config(folder, lambda config: config["rope_parameters"].update(rope_type="dynamic", factor=2.0))
    with running(folder) as model:
        assert model.ask(QUESTION, tokens=4).ids == stock.answer(folder, [QUESTION], [], 4)[1]
    assert "rotary embedding" in why_not(model.plan)


@pytest.mark.parametrize(
    ("family", "quantize"),
    [
        ("qwen2-4", "none"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [("qwen2-4", "4bit"), ("blip2-t5", "none"), ("blip2", "none"), ("qwen3", "none")]
        ),
    ],
)
def test_the_plan_counts_what_graphs_keep(family, quantize, checkpoint, rig):
    used = {}
    for choice in ("off", "auto"):
        machine = rig("2x24GiB").attach()
        with running(checkpoint(family), graphs=choice, quantize=quantize, max_batch=32) as model:
            used[choice] = [card.used for card in machine.cards]
    assert model.plan.graphs
    for share, plain, captured in zip(model.plan.shares, used["off"], used["auto"], strict=True):
        assert captured - plain <= share.graphs
    assert max(used["auto"][gpu] - used["off"][gpu] for gpu in (0, 1)) > model.plan.shares[1].graphs / 3
