"""The kernels in a whole model on simulated cards: the answers, what a token costs, and how the engine does without."""

import contextlib
import shutil
from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton")

from benchmarks.kernels import cost_of_a_token
from models.backends import local
from models.engine.kernels import chunked_delta, delta, experts, products, sums, tables
from models.engine.kernels.attention import BatchedAttention
from models.engine.packed import PackedLinear
from models.hardware.cards import imagined
from models.planning import make_plan
from models.settings import Settings
from tests.support import checkpoints, generic_checkpoints, stock
from tests.support.checkpoints import FAMILIES
from tests.support.comparing import assert_like_stock, assert_planned_truly, watch_batches
from tests.support.harness import running, said, user
from tests.support.program import EXACT, run_json

QUESTION, slow = user("Go on."), pytest.mark.slow


def why_not(plan):
    [note] = [note for note in plan.notes if "without the Triton kernels, which" in note]
    assert not plan.kernels
    return note


def with_trained_norms(source, folder):
    """New norms and biases are all ones or all zeros, so a kernel could leave them out unseen."""
    model, generator = stock.load.__wrapped__(source)[0], torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        if weight.dim() == 1 and "A_log" not in name:
            weight.data += 0.3 * torch.randn(weight.shape, generator=generator)
    model.save_pretrained(shutil.copytree(source, folder))
    return folder


@pytest.mark.parametrize("family", [pytest.param(name, marks=[slow] * (name != "qwen2")) for name in FAMILIES])
def test_in_float32_a_batch_gives_stocks_tokens(family, checkpoint, files, rig, tmp_path):
    folder = checkpoint(family)
    folder = with_trained_norms(folder, tmp_path / "trained") if "qwen" in family or "text" in family else folder
    machine = rig("2x24GiB", broken_peer=True, triton=True).attach()
    with running(folder, max_batch=4) as model:
        assert_planned_truly(model, machine)
        sizes, sees = watch_batches(model), model.engine.family.sees != "nothing"
        questions = [user(*[files["photo"]] * sees, "What is this?"), user("Two?"), user("7" * 70)]
        replies = model.ask_together(*questions, tokens=4)
    for question, reply in zip(questions, replies, strict=True):
        assert reply.ids == stock.answer(folder, [question], reply.media, 4)[1]
    assert model.plan.kernels and model.plan.graphs and max(sizes) > 1, model.plan.notes
    assert (machine.races, machine.early_frees) == (0, 0)


@slow
def test_widths_that_no_tile_divides_with_biases_in_a_batch_of_19(rig, tmp_path):
    sizes = {"layers": 2, "width": 72, "intermediate_size": 107, "num_attention_heads": 3, "num_key_value_heads": 1}
    source = checkpoints.text_only(tmp_path / "new", "llama", attention_bias=True, mlp_bias=True, **sizes)
    folder, questions = with_trained_norms(source, tmp_path / "trained"), [user(f"{n}?") for n in range(19)]
    rig("2x24GiB", triton=True).attach()
    with running(folder, max_batch=19) as model:
        assert_like_stock(folder, questions, model.ask_together(*questions))
    assert model.plan.kernels and model.plan.graphs


@pytest.mark.parametrize(
    ("family", "quantize"),
    [
        ("qwen2-2", "8bit"),
        ("qwen2-2", "4bit"),
        *(pytest.param(family, "8bit", marks=slow) for family in ("qwen3-moe", "qwen3.5-moe", "blip2", "blip2-t5")),
        pytest.param("qwen3.5", "4bit", marks=slow),
    ],
)
def test_quantized_it_answers_as_the_plain_path_and_as_one_card(family, quantize, checkpoint, rig, monkeypatch):
    answers = []
    for cards, kernels in (("24GiB", "off"), ("24GiB", "auto"), ("2x24GiB", "auto")):
        machine = rig(cards, triton=True, broken_peer=True).attach()
        with running(checkpoint(family), quantize=quantize, kernels=kernels) as model:
            assert_planned_truly(model, machine)
            reply = model.ask(QUESTION, tokens=3, request={"logprobs": 0})
        answers.append((reply.ids, [one.logprob for one in reply.logprobs]))
        assert model.plan.graphs and model.plan.kernels == (kernels == "auto"), model.plan.notes
    assert answers[1] == answers[2] and answers[0][0] == answers[1][0]
    assert answers[0][1] == pytest.approx(answers[1][1], abs=0.05 if quantize == "4bit" else 1e-3)
    assert isinstance(model.runner.model.get_submodule(model.engine.family.head), PackedLinear) == (quantize == "4bit")


@slow
def test_experts_in_8_bits_stay_near_the_unquantized_model(rig, tmp_path):
    sizes = checkpoints.EXPERTS | {"moe_intermediate_size": 48, "layers": 3}  # so that an expert is not square
    folder, likeliest = checkpoints.qwen3(tmp_path, "Qwen3VLMoe", **sizes), []
    rig("2x24GiB", triton=True).attach()
    for quantize in ("none", "8bit"):
        with running(folder, quantize=quantize) as model:
            likeliest.append(
                [one.logprob for one in model.ask(QUESTION, tokens=1, request={"logprobs": 5}).logprobs[0].top]
            )
    assert likeliest[1] == pytest.approx(likeliest[0], abs=0.1) and likeliest[1] != likeliest[0]


@slow
def test_a_model_without_a_family_takes_the_8_bit_kernel(rig, tmp_path, monkeypatch):
    folder, answers, calls = generic_checkpoints.BUILDERS["gemma4"](tmp_path / "gemma"), [], []
    multiply = products.multiply
    monkeypatch.setattr(products, "multiply", lambda *given: calls.append(1) or multiply(*given))
    rig("2x24GiB", triton=True).attach()
    for kernels in ("off", "auto"):
        with running(folder, quantize="8bit", kernels=kernels) as model:
            calls.clear()
            answers.append((model.ask(QUESTION, tokens=3).ids, bool(calls)))
    assert answers[0][0] == answers[1][0] and [used for _, used in answers] == [False, True]


@pytest.mark.parametrize(
    ("family", "quantize", "most"),
    [
        ("qwen2", "8bit", 12),
        pytest.param("qwen2", "none", 12, marks=slow),
        pytest.param("qwen2", "4bit", 12, marks=slow),
        pytest.param("qwen3-moe", "8bit", 22, marks=slow),
        pytest.param("qwen3.5", "none", 12, marks=slow),
    ],
)
def test_a_step_is_one_graph_for_each_card_and_one_wait(family, quantize, most, checkpoint, rig):
    machine = rig("2x24GiB", triton=True).attach()
    with running(checkpoint(family), quantize=quantize, dtype="bfloat16", max_batch=1) as model:
        cost, pieces = cost_of_a_token(model, machine), model.runner.graphs.steps[1].pieces
    assert cost.waits == 1 and cost.kernels <= 8 * most + 55
    assert sum(not hasattr(piece, "func") for piece in pieces) == 2, "the others are copies between the cards"


@pytest.mark.parametrize(("family", "triton"), [("qwen2-2", False), pytest.param("qwen3-moe", True, marks=slow)])
def test_in_8_bits_the_host_never_waits_within_a_prompts_chunk(family, triton, checkpoint, rig):
    machine, waits = rig("2x24GiB", triton=triton).attach(), []
    with running(checkpoint(family), quantize="8bit", dtype="bfloat16") as model:
        prefill = model.runner.prefill

        def watched(*arguments):
            before, result = machine.host_syncs, prefill(*arguments)
            waits.append(machine.host_syncs - before)
            return result

        model.runner.prefill = watched
        model.ask(user("7" * 300), tokens=1)
    assert waits == [0, 0]


def test_the_kernels_need_no_graphs(checkpoint, rig):
    machine = rig("24GiB", triton=True, graphs=False).attach()
    with running(folder := checkpoint("qwen2-2")) as model:
        first = model.ask(QUESTION, tokens=3)
        cost, chat = cost_of_a_token(model, machine), [QUESTION, said(first), user("Why?")]
        assert model.ask(*chat, tokens=3).ids == stock.answer(folder, chat, [], 3)[1]
    assert model.plan.kernels and not model.plan.graphs and cost.kernels <= 2 * 12 + 40


@pytest.mark.parametrize("quantize", ["none", "8bit"])
@pytest.mark.slow
def test_where_a_card_has_no_room_matrices_are_joined_on_the_host(quantize, rig, tmp_path):
    folder = checkpoints.text_only(tmp_path, "qwen2", layers=2, width=128, intermediate_size=2048)
    machine = rig("24GiB", triton=True).attach()
    with running(folder, context=64, max_batch=1, graphs="off", quantize=quantize) as model:
        [share], [card] = model.plan.shares, machine.cards
        assert card.used <= 1.01 * share.weights and card.peak_ever <= share.planned and model.plan.kernels


def no_compiler(*_, **__):
    raise RuntimeError("Failed to find C compiler")


def spoiled(function, on_card=1):
    def wrong(*arguments, **options):
        result = function(*arguments, **options)
        first = result[0] if isinstance(result, tuple) else result
        if first.device.index == on_card:
            first.copy_(first.roll(1, -1))
        return result

    return wrong


@pytest.mark.parametrize(
    ("family", "owner", "name"),
    [
        ("qwen2-2", sums, "activate"),
        pytest.param("qwen2-2", BatchedAttention, "attend", marks=slow),
        pytest.param("qwen2-2", BatchedAttention, "store", marks=slow),
        pytest.param("qwen3.5", delta, "advance", marks=slow),
        pytest.param("qwen3.5", chunked_delta, "apply_delta_rule", marks=slow),
        *(pytest.param("qwen3-moe", experts, name, marks=slow) for name in ("route", "decode", "prefill")),
    ],
)
def test_a_kernel_that_is_wrong_on_one_card_costs_neither_the_answer_nor_the_graphs(
    family, owner, name, checkpoint, rig, monkeypatch
):
    machine = rig("2x24GiB", triton=True).attach()
    monkeypatch.setattr(owner, name, spoiled(getattr(owner, name)))
    with running(folder := checkpoint(family)) as model:
        assert_planned_truly(model, machine)
        assert model.ask(QUESTION, tokens=3).ids == stock.answer(folder, [QUESTION], [], 3)[1]
    assert model.plan.graphs and "than the plain path" in why_not(model.plan)


def one_turn_of_each_span(monkeypatch):
    cut = tables.cut_into_spans
    shortened = lambda ranges: [[(a, min(b, a + 128)) for a, b in row] for row in cut(ranges)]  # noqa: E731
    monkeypatch.setattr(tables, "cut_into_spans", shortened)


def the_first_rows_cache(monkeypatch):
    fill = tables.CacheTables.fill

    def wrong(self, rows):
        fill(self, [replace(row, cache=rows[0].cache) for row in rows])

    monkeypatch.setattr(tables.CacheTables, "fill", wrong)


def one_turn_of_each_expert(monkeypatch):
    search = torch.searchsorted

    def wrong(*arguments, **options):
        starts = search(*arguments, **options)
        starts[-1:].copy_(torch.minimum(starts[-1:], starts[-2:-1] + 64))
        return starts

    monkeypatch.setattr(torch, "searchsorted", wrong)


@pytest.mark.parametrize(
    ("family", "spoil"),
    [
        ("qwen2-2", one_turn_of_each_span),
        pytest.param("qwen2-2", the_first_rows_cache, marks=slow),
        pytest.param("qwen3-moe", one_turn_of_each_expert, marks=slow),
    ],
)
def test_the_trials_take_the_paths_of_a_long_video(family, spoil, checkpoint, rig, monkeypatch):
    rig("24GiB", triton=True, long_trials=True).attach()
    spoil(monkeypatch)
    with running(checkpoint(family), graphs="off") as model:
        assert "than the plain path" in why_not(model.plan)


@pytest.mark.parametrize("stage", ["before", pytest.param("after", marks=slow)])
def test_when_the_kernels_fail_the_precision_is_chosen_again(stage, rig, tmp_path, monkeypatch):
    """The card has room for 8 bits. The first trial comes before the model loads, and the others after."""
    folder = checkpoints.text_only(tmp_path, "qwen2", layers=4, width=256)
    options = {"context": 64, "max_batch": 1, "graphs": "off", "dtype": "bfloat16"}
    settings = Settings(model=str(folder), reserve=0, quantize="8bit", **options)
    free = make_plan(settings, imagined("1GiB"))[1].shares[0].planned + 100_000
    assert make_plan(settings.replace(quantize="auto"), imagined(f"{free}B"))[1].quantize == "8bit"
    rig("24GiB", free=f"{free}B", triton=True).attach()
    monkeypatch.setattr(*((products, "multiply") if stage == "before" else (sums, "add_and_normalize")), no_compiler)
    with running(folder, **options) as model:
        assert model.ask(QUESTION, tokens=2).completion_tokens == 2
    assert model.plan.quantize == "4bit" and "C compiler" in why_not(model.plan)


@pytest.mark.parametrize("lacking", ["Ampere", "compiler", "Python.h"])
def test_what_the_machine_lacks_is_known_before_any_trial(lacking, checkpoint, rig, monkeypatch, tmp_path):
    rig("24GiB", triton=True, capability=(7, 5) if lacking == "Ampere" else (8, 6)).attach()
    monkeypatch.setattr(products, "multiply", None)
    if lacking == "compiler":
        monkeypatch.setenv("CC", "/absent/gcc")
    if lacking == "Python.h":
        monkeypatch.setattr("sysconfig.get_path", lambda name: tmp_path)
    with running(checkpoint("qwen2-2"), graphs="off") as model:
        assert lacking in why_not(model.plan)


def test_one_card_without_the_kernels_decides_for_all():
    cards = imagined("2x7.5GiB")
    plan = make_plan(Settings(), [cards[0], replace(cards[1], kernel_fault="GPU 1 is older than Ampere")])[1]
    assert plan.quantize == "4bit" and "GPU 1 is older" in why_not(plan)


@pytest.mark.parametrize(
    ("trouble", "words"), [("die", "process ended"), ("fault", "illegal memory"), ("hang", "hung")]
)
@pytest.mark.slow
def test_a_worker_lost_to_the_kernels_and_one_lost_to_the_graphs_are_followed_by_a_third(trouble, words, monkeypatch):
    monkeypatch.setattr(local, "WORKER", "tests.support.scripted_worker")
    monkeypatch.setattr(local, "TRIAL_TIMEOUT", dict.fromkeys(local.TRIAL_TIMEOUT, 0.01))
    settings = Settings(gpus="cpu", model=f"{trouble} in kernels and capture")
    with contextlib.closing(local.LocalBackend(settings)) as backend:
        backend.start(lambda progress: None)
        assert words in backend.plan.kernel_fault and not backend.plan.graphs


@slow
def test_a_kernel_that_crashes_the_real_worker_costs_only_the_kernels(checkpoint, rig, tmp_path):
    env = rig("2x24GiB", triton=True).env
    simulator = env["PYTHONPATH"].split(":")[0]
    source = shutil.copytree(simulator, tmp_path / "site") / "virtual_cuda/kernels.py"
    crash = 'kernel.__name__ == "_activate" and __import__("os").abort(); function(**values)'
    source.write_text(source.read_text().replace("function(**values)", crash))
    env["PYTHONPATH"] = env["PYTHONPATH"].replace(simulator, str(tmp_path / "site"))
    reply = run_json(
        "ask", "Go on.", "--model", folder := checkpoint("qwen2-2"), *EXACT, "--max-new-tokens", 4, env=env
    )
    assert reply["text"] == stock.text(folder, stock.answer(folder, [QUESTION], [], 4)[1])
    assert any("while they were being tested" in note for note in reply["notes"])


def test_the_patch_embedding_runs_no_convolution(checkpoint, files, monkeypatch):
    question = user(files["clip"], "What happens?")
    with monkeypatch.context() as patched, running(folder := checkpoint("qwen2-2"), gpus="cpu") as model:
        patched.setattr("torch.nn.functional.conv3d", None)
        reply = model.ask(question, tokens=3)
    assert reply.ids == stock.answer(folder, [question], reply.media, 3)[1]
