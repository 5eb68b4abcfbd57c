"""The checkpoint's own draft head: what it computes, where its cache goes, and what a bad one costs."""

import contextlib
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import scaled_dot_product_attention, silu

from models.conversation import Sender
from models.engine.drafts.drafting import Drafting
from models.engine.drafts.head import HeadDrafter
from models.engine.drafts.length import Costs, Speculation
from models.hardware.cards import imagined
from models.planning import make_plan
from models.settings import Settings
from tests.support import packing, stock
from tests.support.checkpoints import edit_config
from tests.support.harness import running, said, user

slow = pytest.mark.slow
FULL_ATTENTION = "model.language_model.layers.3."
NORMS = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")


def changed(source, folder, change):
    shutil.copytree(source, folder)
    weights = load_file(source / "model.safetensors")
    change(weights)
    save_file({k: v.contiguous() for k, v in weights.items()}, folder / "model.safetensors", {"format": "pt"})
    return folder


def add_random_head(weights):
    dice = torch.Generator().manual_seed(1)
    shapes = {f"layers.0.{k.removeprefix(FULL_ATTENTION)}": v.shape for k, v in weights.items() if FULL_ATTENTION in k}
    for name, shape in (shapes | {f"{norm}.weight": (64,) for norm in NORMS} | {"fc.weight": (64, 128)}).items():
        weights[f"mtp.{name}"] = torch.randn(shape, generator=dice) * (0.3 if len(shape) == 1 else 0.15)


def add_right_head(weights):
    """No layer adds anything, so each token follows from the one before, which the head passes on."""
    add_random_head(weights)
    for name, weight in weights.items():
        is_output = any(part in name for part in ("o_proj", "out_proj", "down_proj")) and "visual" not in name
        if is_output or name.removeprefix("mtp.").removesuffix(".weight") in NORMS:
            weight.zero_()
    weights["mtp.fc.weight"] = torch.eye(64, 128)


@pytest.fixture(scope="module")
def headed(checkpoint, tmp_path_factory):
    def build(family="qwen3.5", change=add_random_head):
        return changed(checkpoint(family), tmp_path_factory.mktemp("headed") / "model", change)

    return build


@pytest.fixture
def proposals(monkeypatch):
    """Has the head alone draft at every step. Each draft is listed with its tokens so far and its hidden states."""
    found = []

    class Watched(HeadDrafter):
        def propose(self, tokens, most):
            states = []
            with self.runner.module.register_forward_hook(lambda _, __, output: states.append(output.cpu()[0, 0])):
                draft = super().propose(tokens, most)
            found.append((len(tokens), draft.tokens, states))
            return draft._replace(source=f"head {len(tokens)}", prior=1.0)

    def for_sequence(drafting, sequence):
        drafter = Watched(drafting.runner.draft_head, sequence)
        drafter.cost = 0
        return Speculation([drafter], Costs(0.0))

    monkeypatch.setattr(Drafting, "for_sequence", for_sequence)
    return found


def by_the_formula(weights, embeds, hidden, cos, sin):
    """The head's last hidden state, from all the pairs at once and with no cache. Each input is [tokens, ...]."""

    def norm(values, name):
        return values * (values.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * (1 + weights[f"mtp.{name}.weight"])

    def times(values, name):
        return values @ weights[f"mtp.{name}.weight"].T

    def turn(heads):
        first, second, rest = heads.split([4, 4, 8], -1)
        turned = torch.cat([first, second], -1) * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]
        return torch.cat([turned, rest], -1)

    def feed(values, name):
        return times(silu(times(values, f"{name}.gate_proj")) * times(values, f"{name}.up_proj"), f"{name}.down_proj")

    x = times(torch.cat([norm(embeds, "pre_fc_norm_embedding"), norm(hidden, "pre_fc_norm_hidden")], -1), "fc")
    normed, own, mlp = norm(x, "layers.0.input_layernorm"), "layers.0.self_attn", "layers.0.mlp"
    query, gate = times(normed, f"{own}.q_proj").unflatten(1, (4, 32)).chunk(2, -1)
    key, value = (times(normed, f"{own}.{name}_proj").unflatten(1, (2, 16)) for name in "kv")
    three = turn(norm(query, f"{own}.q_norm"))[-1:], turn(norm(key, f"{own}.k_norm")), value
    attended = scaled_dot_product_attention(*(one.transpose(0, 1) for one in three), enable_gqa=True)[:, 0]
    x = x[-1] + times((attended * gate[-1].sigmoid()).flatten(), f"{own}.o_proj")
    normed = norm(x, "layers.0.post_attention_layernorm")
    if f"mtp.{mlp}.gate.weight" not in weights:
        return norm(x + feed(normed, mlp), "norm")
    scores, chosen = times(normed, f"{mlp}.gate").topk(2)
    for share, expert in zip(scores.softmax(0), chosen.tolist(), strict=True):
        x = x + share * feed(normed, f"{mlp}.experts.{expert}")
    return norm(x + times(normed, f"{mlp}.shared_expert_gate").sigmoid() * feed(normed, f"{mlp}.shared_expert"), "norm")


@torch.no_grad()
def check(folder, chat, reply, proposals):
    """The tokens are stock's, and each draft is the formula's, given stock's embeddings and hidden states."""
    model, weights = stock.load(folder)[0], load_file(folder / "model.safetensors")
    decoder, seen = model.model.language_model, ([], [], [], [])

    def note(_, __, inputs, output):
        seen[0].append(inputs["inputs_embeds"][0])
        seen[1].append(output.last_hidden_state[0])

    def note_rotation(_, __, output):
        seen[2].append(output[0][0])
        seen[3].append(output[1][0])

    with contextlib.ExitStack() as hooks:
        hooks.enter_context(decoder.register_forward_hook(note, with_kwargs=True))
        hooks.enter_context(decoder.rotary_emb.register_forward_hook(note_rotation))
        assert reply.ids == stock.answer(folder, chat, reply.media, len(reply.ids))[1]
    all_embeds, all_hidden, cos, sin = map(torch.cat, seen)
    assert proposals
    for known, tokens, states in proposals:
        embeds, hidden = all_embeds[1:known], all_hidden[: known - 1]
        for token, state in zip(tokens[: len(cos) - known + 1], states, strict=False):
            expected = by_the_formula(weights, embeds, hidden, cos[: len(hidden)], sin[: len(hidden)])
            assert torch.allclose(state, expected, atol=2e-3) and token == model.lm_head(state).argmax()
            embeds = torch.cat([embeds, decoder.embed_tokens.weight[token, None]])
            hidden = torch.cat([hidden, expected[None]])
    proposals.clear()


@pytest.mark.parametrize(
    ("family", "cards"),
    [
        ("qwen3.5", None),
        pytest.param("qwen3.5", {"broken_peer": True}, marks=slow),
        pytest.param("qwen3.5-moe", {}, marks=slow),
    ],
    ids=str,
)
def test_drafts_follow_the_formula_after_pictures_a_prefetch_and_in_a_follow_up(
    family, cards, headed, files, rig, proposals
):
    machine = None if cards is None else rig("2x24GiB", **cards).attach()
    question = user(files["photo"], files["clip"], "What is this?")
    with running(folder := headed(family), draft="auto", max_batch=1, **{} if machine else {"gpus": "cpu"}) as model:
        if machine:
            prefill, waits = model.runner.draft_head.read_chunk, []

            def watched(*arguments):
                before = machine.host_syncs
                prefill(*arguments)
                waits.append(machine.host_syncs - before)

            model.runner.draft_head.read_chunk = watched
        model.ask(question, request={"sender": Sender(scope="chat", draft="draft-1"), "pauses_at_question": True})
        reply = model.ask(question, tokens=6, request={"sender": Sender(scope="chat"), "pauses_at_question": True})
        check(folder, [question], reply, proposals)
        follow_up = model.ask(*(chat := [question, said(reply), user("Why?")]), tokens=4)
        check(folder, chat, follow_up, proposals)
    assert 0 < reply.cached_tokens < follow_up.cached_tokens and not any("not used" in one for one in model.plan.notes)
    if machine:
        assert waits and not any(waits) and (machine.races, machine.early_frees) == (0, 0) and model.plan.graphs


@pytest.mark.parametrize("keep_cache", [True, pytest.param(False, marks=slow)])
def test_the_head_keeps_up_through_shared_steps_and_a_preemption(keep_cache, headed, proposals, monkeypatch):
    monkeypatch.setattr("models.engine.drafts.head.BACKLOG", 5)
    with running(folder := headed(), draft="auto", gpus="cpu") as model:
        sample, engine = model.runner.sample, model.engine

        def preempting(hidden, states):
            if (first := model.sequences[0]).num_output_tokens == 9:
                model.runner.sample = sample
                engine.inbox.put(lambda: engine._preempt(first, keep_cache))
            return sample(hidden, states)

        model.runner.sample = preempting
        with model.held(2):
            numbers = model.submit(question := user("Go on."), tokens=24), model.submit(user("Other."), tokens=16)
        reply = model.result(numbers[0])
        assert model.runner.sample == sample
    check(folder, [question], reply, [one for one in proposals if one[0] > reply.prompt_tokens + 16])


def test_accepted_tokens_reach_the_heads_cache(headed, proposals):
    def change(weights):
        """The head's layer adds so little that its guesses stay right, but enough to show in its hidden states."""
        add_right_head(weights)
        weights["mtp.fc.weight"][:, 64:] = 0.02 * torch.eye(64)
        weights["mtp.layers.0.self_attn.o_proj.weight"] = 0.05 * torch.eye(64)

    with running(folder := headed(change=change), draft="auto", gpus="cpu") as model:
        reply = model.ask(question := user("Go on."), tokens=16)
    check(folder, [question], reply, proposals)
    assert reply.accepted_tokens > 6


@slow
def test_the_head_drafts_beside_the_kernels(headed, rig, proposals):
    machine = rig("2x24GiB", triton=True).attach()
    with running(folder := headed(), draft="auto", max_batch=1, graphs="off") as model:
        reply = model.ask(question := user("Go."), tokens=4)
    check(folder, [question], reply, proposals)
    assert model.plan.kernels and (machine.races, machine.early_frees) == (0, 0)


@slow
def test_the_plan_bounds_the_peak_with_a_full_context(headed, rig, proposals):
    machine = rig("2x24GiB").attach()
    with running(headed(), draft="auto", max_batch=1, context=512) as model:
        reply = model.ask(user("x" * 430), tokens=6)
    assert reply.prompt_tokens > 400 and reply.drafted_tokens
    assert all(card.peak_ever <= share.planned for card, share in zip(machine.cards, model.plan.shares, strict=True))


def stack_experts(weights):
    def stack(*names):
        each = [[weights.pop(f"mtp.layers.0.mlp.experts.{n}.{name}_proj.weight") for name in names] for n in range(6)]
        weights[f"mtp.layers.0.mlp.experts.{'_'.join(names)}_proj"] = torch.stack([torch.cat(one) for one in each])

    stack("gate", "up")
    stack("down")


@slow
@pytest.mark.parametrize("stored", ["stacked", "gptq", "awq", "fp8", "plain beside gptq"])
def test_a_head_is_read_however_it_is_stored(stored, headed, tmp_path, proposals):
    source = headed("qwen3.5" if stored == "awq" else "qwen3.5-moe")
    if stored == "stacked":
        folder, plain = changed(source, tmp_path / "stacked", stack_experts), source
    elif stored == "fp8":
        folder, plain = packing.in_fp8_blocks(source, tmp_path, block=32)
    else:
        folder, plain = packing.packed(source, tmp_path, stored.split()[-1])
    if stored == "plain beside gptq":

        def unpack(weights):
            for name in [name for name in weights if name.startswith("mtp.")]:
                del weights[name]
            weights |= {k: v for k, v in load_file(plain / "model.safetensors").items() if k.startswith("mtp.")}

        folder = changed(folder, tmp_path / "mixed", unpack)
    with running(folder, draft="auto", gpus="cpu") as model:
        reply = model.ask(question := user("Go on."), tokens=5)
    check(plain, [question], reply, proposals)


@pytest.mark.parametrize(
    ("family", "quantize"),
    [("qwen3.5", "none"), *(pytest.param(*one, marks=slow) for one in (("qwen3.5", "4bit"), ("qwen3.5-moe", "8bit")))],
)
def test_a_head_that_is_always_right_is_always_accepted(family, quantize, headed):
    folder, replies = headed(family, add_right_head), []
    for draft in ("off", "auto"):
        with running(folder, draft=draft, gpus="cpu", quantize=quantize) as model:
            replies.append((model.ask(user("Go on."), tokens=21), model.plan.fingerprint))
    (plain, before), (drafted, after) = replies
    assert (drafted.ids, after) == (plain.ids, before)
    checked, accepted = model.sequences[0].speculation.counts("head")
    assert checked == accepted >= (2 if quantize == "4bit" else 10)  # beside 4-bit layers so small, it costs too much


DAMAGES = {
    "misshapen": lambda weights: weights.update({"mtp.fc.weight": torch.ones(64, 64)}),
    "incomplete": lambda weights: weights.pop("mtp.norm.weight"),
    "not finite": lambda weights: weights["mtp.layers.0.mlp.up_proj.weight"][3, 3].fill_(torch.nan),
    "without a scale": lambda weights: weights.pop("mtp.layers.0.mlp.up_proj.scales"),
}


@pytest.mark.parametrize("damage", ["misshapen", *(pytest.param(one, marks=slow) for one in list(DAMAGES)[1:])])
def test_a_damaged_head_costs_only_the_head(damage, headed, tmp_path):
    source = plain = headed()
    if damage == "without a scale":
        source, plain = packing.packed(source, tmp_path, "gptq")
    with running(changed(source, tmp_path / "damaged", DAMAGES[damage]), draft="auto", gpus="cpu") as model:
        reply = model.ask(question := user("Go on."), tokens=4)
    assert reply.ids == stock.answer(plain, [question], [], 4)[1] and not model.runner.draft_head
    assert sum("draft head is damaged" in note for note in model.plan.notes) == 1


def test_the_files_say_whether_there_is_a_head_and_until_then_the_config(checkpoint, headed, tmp_path):
    def weights(folder, **options):
        plan = make_plan(Settings(model=str(folder), dtype="float32", **options), imagined("24GiB"))[1]
        return plan.shares[0].weights

    lacking = shutil.copytree(checkpoint("qwen3.5"), tmp_path / "lacking")
    edit_config(lacking, lambda config: config["text_config"].update(mtp_num_hidden_layers=1))
    bare = shutil.copytree(lacking, tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    whole = headed()
    size = sum(v.nbytes for k, v in load_file(whole / "model.safetensors").items() if "mtp." in k)
    assert weights(bare) == weights(whole) and weights(lacking) == weights(whole, draft="off")
    assert weights(whole) - weights(lacking) == pytest.approx(size, rel=0.03)
