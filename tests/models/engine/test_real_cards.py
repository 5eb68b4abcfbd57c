"""On the machine's real cards, with small random checkpoints, so that no network is needed: `pytest -m gpu`."""

import contextlib
import gc
import json
from dataclasses import replace

import pytest
import torch

from models.engine.loading import loader
from models.errors import UserError
from models.settings import Settings
from tests.support import generic_checkpoints, stock, stock_chat
from tests.support.checkpoints import FAMILIES
from tests.support.comparing import LONG_TEXT, assert_like_stock, conversation, mixed_questions, watch_batches
from tests.support.harness import running, user
from tests.support.kernel_checks import FORMATS, assert_experts_like_plain, assert_like_sdpa, assert_product_like_plain
from tests.support.packing import LAYOUTS
from tests.support.program import EXACT, run, run_json

pytestmark = [pytest.mark.gpu, pytest.mark.slow]
QUESTION = user(LONG_TEXT)
MIB = 1 << 20


@pytest.fixture(autouse=True)
def real_cards():
    if not torch.cuda.is_available():  # also once another test has put the simulator into this process
        pytest.skip("there is no GPU")
    yield
    gc.collect()
    torch.cuda.empty_cache()


def assert_fast_paths_kept(notes):
    assert not [note for note in notes if "slower" in note or "failed" in note]


def stock_alike(model):
    """Stock transformers on the first card, in the precision and with the quantization of a running model."""
    plan = replace(model.plan, assignment=dict.fromkeys(model.plan.assignment, 0))
    devices = {0: torch.device("cuda", 0)}
    return loader.load_weights(model.engine.family, plan, Settings(), devices, lambda progress: None, as_stock=True)


def shortfall(reference, prompt, answer):
    """How far the least likely of an answer's tokens lies below the reference's choice, in standard deviations."""
    with torch.no_grad():
        logits = reference(input_ids=torch.tensor([prompt + answer]).cuda(0)).logits
    logits = logits[0, len(prompt) - 1 : -1].float().cpu()
    return float(((logits.amax(1) - logits[range(len(answer)), answer]) / logits.std(1)).max())


@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_tokens_equal_stock_alone_and_in_a_batch(family, checkpoint, files):
    with running(folder := checkpoint(family), max_batch=4) as model:
        conversation(model, folder, files)
        sizes, questions = watch_batches(model), mixed_questions(model, files)
        model.engine.eos_ids, ends = set(), model.engine.eos_ids
        model.ask_together(*questions)
        model.engine.eos_ids = ends
        assert_like_stock(folder, questions, model.ask_together(*questions))
    assert max(sizes) > 1 and model.plan.graphs, model.plan.notes
    assert_fast_paths_kept(model.plan.notes)


@pytest.mark.parametrize("name", stock_chat.MODELS)
def test_a_model_without_a_family_gives_stocks_tokens(name, files, tmp_path):
    with running(folder := generic_checkpoints.BUILDERS[name](tmp_path / name)) as model:
        assert not model.plan.on_cpu
        stock_chat.conversation(model, folder, files)


@pytest.mark.parametrize("family", FAMILIES)
def test_graphs_are_kept_in_the_cards_own_precision_and_change_no_token(family, checkpoint, files):
    with running(checkpoint(family), dtype="auto", max_batch=32) as model:
        answers = []
        for graphs in (model.runner.graphs, None):
            model.runner.graphs = graphs
            model.engine.inbox.put(model.engine.prefix_cache.clear)
            answers.append([model.ask(question).ids for question in mixed_questions(model, files)])
    assert answers[0] == answers[1] and model.plan.graphs, model.plan.notes
    assert_fast_paths_kept(model.plan.notes)


@pytest.mark.parametrize("family", ["qwen2", "qwen3", "qwen3.5"])
@pytest.mark.parametrize(
    ("dtype", "quantize"), [("auto", "none"), ("float16", "none"), ("auto", "8bit"), ("auto", "4bit")]
)
def test_in_lower_precision_each_token_is_near_stocks_choice(family, dtype, quantize, checkpoint, files):
    """A token drawn at random would fall about three deviations short."""
    with running(checkpoint(family), dtype=dtype, quantize=quantize, max_batch=4) as model:
        assert_fast_paths_kept(model.plan.notes)
        replies = model.ask_together(QUESTION, user("One?"), user("Two, and more?"))
        assert model.ask(user(files["clip"], "What is this?")).completion_tokens
    reference = stock_alike(model)
    for number, reply in enumerate(replies):
        assert shortfall(reference, model.sequences[number].prompt.ids, reply.ids) < 1


def test_a_seed_gives_the_cpus_tokens_alone_and_in_a_batch(checkpoint):
    sampling = {"temperature": 1.0, "top_p": 0.9, "repetition_penalty": 1.2}
    with running(checkpoint("qwen2"), gpus="cpu") as model:
        expected = model.ask(QUESTION, seed=7, **sampling).ids
    with running(checkpoint("qwen2")) as model:
        assert model.ask(QUESTION, seed=7, **sampling).ids == expected != model.ask(QUESTION, seed=8, **sampling).ids
        assert model.ask_together(user("Another?"), QUESTION, seed=7, **sampling)[1].ids == expected


@contextlib.contextmanager
def memory_taken():
    """Fills the first card up to this process's limit."""
    held = []
    for size in (64 * MIB, MIB, 4096):
        with contextlib.suppress(torch.OutOfMemoryError):
            while True:
                held.append(torch.empty(size, dtype=torch.uint8, device="cuda:0"))
    try:
        yield
    finally:
        held.clear()


@pytest.mark.parametrize("family", ["qwen2", "qwen3.5"])
def test_after_the_card_runs_out_of_memory_the_next_request_works(family, checkpoint, files):
    question = user(files["wide"], LONG_TEXT)
    try:
        with running(folder := checkpoint(family), max_memory=torch.cuda.memory_reserved(0) + 512 * MIB) as model:
            with memory_taken(), pytest.raises(UserError, match="GPU 0 ran out of memory"):
                model.ask(question)
            assert_like_stock(folder, [question], [model.ask(question)])
    finally:
        for index in range(torch.cuda.device_count()):
            torch.cuda.set_per_process_memory_fraction(1.0, index)


def test_the_worker_answers_as_stock_does(checkpoint):
    folder = checkpoint("qwen2")
    reply = run_json("ask", LONG_TEXT, "--model", folder, *EXACT, "--max-new-tokens", 12)
    assert reply["text"] == stock.text(folder, stock.answer(folder, [QUESTION], [], 12)[1])
    assert_fast_paths_kept(reply["notes"])


def test_the_doctor_finds_the_cards_and_nothing_wrong_with_the_engine(checkpoint, tmp_path):
    result = run("doctor", "--model", checkpoint("qwen2"), "--report", path := tmp_path / "report.md")
    report = path.read_text()
    assert result.returncode == 0, report
    assert torch.cuda.get_device_name(0) in report and "| Graphs against eager | The same" in report


@pytest.mark.parametrize(
    ("dtype", "heads", "kv_heads", "size"),
    [
        (torch.bfloat16, 28, 4, 128),
        (torch.bfloat16, 16, 4, 256),
        (torch.float16, 32, 32, 80),
        (torch.float16, 9, 3, 64),
        (torch.float32, 64, 2, 128),
    ],
    ids=str,
)
def test_batched_attention_agrees_with_sdpa(dtype, heads, kv_heads, size):
    if torch.cuda.get_device_capability(0)[0] < 8:
        pytest.skip("Triton does not support this card")
    for lengths in ([1], [9000], [1, 2, 63, 64, 65, 129, 5000], list(range(100, 131))):
        assert_like_sdpa(torch.device("cuda", 0), dtype, heads, kv_heads, size, lengths)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_products_agree_with_the_plain_path_and_repeat_exactly(format, dtype):
    if torch.cuda.get_device_capability(0)[0] < 8:
        pytest.skip("Triton does not support this card")
    for rows, outputs, columns in ((1, 3584, 18944), (32, 4608, 3584), (45, 1282, 3420), (7, 6, 70)):
        assert_product_like_plain(format, dtype, rows, outputs, columns)
    assert_experts_like_plain(format, dtype, tokens=37, experts=16, slots=4, width=2048, inner=768)


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_packed_checkpoint_answers_as_its_plain_twin(name, checkpoint, tmp_path):
    packed, plain = LAYOUTS[name](checkpoint("qwen2-4"), tmp_path)
    with running(packed) as model:
        assert model.ask(QUESTION).ids == stock.answer(plain, [QUESTION], [], 12)[1]
    assert_fast_paths_kept(model.plan.notes)


def test_a_schema_penalties_and_log_probabilities_share_a_batch(checkpoint):
    schema = {
        "type": "object",
        "properties": {"legs": {"enum": [2, 4]}},
        "required": ["legs"],
        "additionalProperties": False,
    }
    asked = [{"request": {"schema": schema}}, {"request": {"logprobs": 3}, "presence_penalty": 2}, {}]
    with running(folder := checkpoint("qwen2-4"), max_batch=4) as model:
        alone = [model.ask(user("?"), tokens=40, **how) for how in asked]
        with model.held(len(asked)):
            numbers = [model.submit(user("?"), tokens=40, **how) for how in asked]
        assert [model.result(number).ids for number in numbers] == [reply.ids for reply in alone]
        prompt = model.sequences[0].prompt.ids
    assert json.loads(alone[0].text)["legs"] in (2, 4)
    with torch.no_grad():
        expected = stock.load(folder)[0](torch.tensor([prompt])).logits[0, -1].log_softmax(0).topk(3).values
    assert [one.logprob for one in alone[1].logprobs[0].top] == pytest.approx(expected.tolist(), abs=1e-3)
