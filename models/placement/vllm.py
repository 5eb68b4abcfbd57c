"""The plan for --backend vllm: the best valid layout, and the commands that start it."""

import json
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from ..errors import UserError
from ..hardware.cards import Card, label, roomiest
from ..notes import Note, Text, flag
from ..results import PlanSummary
from ..settings import Settings
from ..utils.units import GIB
from .footprint import KEEPS_EVERY_FRAME, Cuts, Footprint, Shape
from .layouts import Layout, in_rank_order, lay_out, usable_share
from .plan import DeviceMap, Plan
from .planner import LONGEST_DEFAULT, SHORTEST, check_context, longest_fitting, say_lowered, say_overfull

BATCH_TOKENS = 8192  # the most that vLLM takes in one step by default
HYBRID_BATCHES = [32, 16, 8, 4]
HOST_MARGIN = 4 * GIB  # for vLLM's own processes
PORT = 8000


@dataclass
class VllmPlan(Plan):
    tensor: int = 1
    stages: list[int] = field(default_factory=list)
    nodes: int = 1
    program: str = "vllm"
    master: str = ""
    flags: list[str] = field(default_factory=list)
    own_flags: list[str] = field(default_factory=list)  # those of --vllm-args
    environment: dict[str, str] = field(default_factory=dict)

    def arguments(self, port: int, node: int = 0) -> list[str]:
        across = ["--nnodes", str(self.nodes), "--node-rank", str(node), "--master-addr", self.master]
        role = ["--headless"] if node else ["--host", "127.0.0.1", "--port", str(port)]
        return ["serve", self.model, *role, *across * (self.nodes > 1), *self.flags, *self.own_flags]

    @property
    def device_map(self) -> DeviceMap:
        return {}

    @property
    def commands(self) -> list[str]:
        variables = " ".join(f"{name}={shlex.quote(value)}" for name, value in self.environment.items())
        return [f"{variables} {shlex.join([self.program, *self.arguments(PORT, node)])}" for node in range(self.nodes)]

    @property
    def public_commands(self) -> list[str]:
        return replace(self, own_flags=[]).commands

    def summary(self) -> PlanSummary:
        engines_own = dict.fromkeys(["device_map", "chunk", "max_batch", "graphs", "kernels"])
        summary = super().summary().model_copy(update=engines_own)
        summary.tensor_parallel = self.tensor
        summary.pipeline_parallel = len(self.stages)
        summary.stages = self.stages
        summary.command = self.commands[0]
        summary.commands = self.commands
        return summary


def plan_for_vllm(footprint: Footprint, cards: list[Card], settings: Settings) -> VllmPlan:
    cuts, name = _checked_cuts(footprint, settings), footprint.name
    check_context(settings.context, footprint.limit, name)
    wanted = settings.context or min(footprint.limit, LONGEST_DEFAULT)
    has_peers = settings.transfer == "direct" or (settings.transfer == "auto" and all(c.has_peers for c in cards))

    def merit(layout: Layout) -> tuple[Any, ...]:
        """Tensor parallel is quicker for one user, but exchanges data in every layer, which needs direct copies."""
        return layout.fits, layout.context, layout.pairs_like_cards, layout.tensor * (1 if has_peers else -1)

    layout: Layout | None = None
    for chosen, tensors in _valid(cuts, footprint, cards, settings):
        best = max((_longest(footprint, cuts, chosen, t, wanted, settings) for t in tensors), key=merit)
        if not layout or (best.fits and (not layout.fits or best.context > layout.context)):
            layout = best
        if layout.fits and layout.context == wanted:
            break
    if not layout:
        raise UserError(
            "vLLM cannot spread this model over {nodes} machines.[ Leave out {@nodes}.]", nodes=settings.nodes
        )
    used = [share.card for share in layout.shares]
    context = layout.context
    plan = VllmPlan(name, footprint.dtype, "none", footprint.at("none"), _shape(context), {}, layout.shares, "vLLM")
    plan.tensor, plan.stages, plan.nodes = layout.tensor, layout.stages, settings.nodes
    plan.master, plan.program = settings.master_addr, settings.vllm_program
    batch = layout.sequences if any(part.state for part in footprint.parts) else settings.given_max_batch
    _write_command(plan, cuts, used, has_peers, batch, settings)

    plan.notes.append(
        Note(
            "vLLM runs it as tensor parallel {tensor} x pipeline parallel {stages}, which suits its {heads} attention "
            "heads and {kv_heads} KV heads. Its working memory is an estimate.",
            "vllm_layout",
            tensor=layout.tensor,
            stages=len(layout.stages),
            heads=cuts.heads,
            kv_heads=cuts.kv_heads,
        )
    )
    if idle := [label(card.gpu) for card in cards if card not in used]:
        plan.notes.append(
            Note(
                "Left unused, since vLLM has no valid layout for more cards that fits as well: {cards}.",
                "cards_unused",
                cards=", ".join(idle),
            )
        )
    if len(used) > 1 and not has_peers:
        plan.notes.append(
            Note("The cards have no working peer access, so direct copies are switched off.", "no_peer_access")
        )
    if not layout.fits:
        plan.refusal = Text(
            "{shortfall}[ Use an AWQ or GPTQ checkpoint, more cards, or {@backend:local}, which can quantize.]",
            shortfall=say_overfull(name, context, layout.shares),
        )
    elif context < wanted:
        plan.notes.append(say_lowered(wanted, context))
    return plan


def _checked_cuts(footprint: Footprint, settings: Settings) -> Cuts:
    if footprint.cuts is None:
        raise UserError("vLLM cannot run {model}.[ Use {@backend:local}.]", model=footprint.name)
    if settings.quantize not in ("auto", "none") or footprint.quantized_by == "bitsandbytes":
        raise UserError("vLLM does not come with bitsandbytes.[ Use an AWQ or GPTQ checkpoint, or {@backend:local}.]")
    if settings.offload != "none":
        raise UserError("Only {@backend:local} offloads experts.[ Use that, or leave out {@offload}.]")
    if settings.placement not in ("auto", "balanced", "single"):
        raise UserError(
            "{@placement:{placement}} does not apply to vLLM.[ Choose the cards with {@gpus}.]",
            placement=settings.placement,
        )
    return footprint.cuts


def _valid(
    cuts: Cuts, footprint: Footprint, cards: list[Card], settings: Settings
) -> Iterator[tuple[list[Card], list[int]]]:
    """The sets of a machine's cards that have a layout, the largest first, each with its layouts' tensor sizes.

    No stage spans machines.
    """
    most_stages = sum(part.role == "layer" for part in footprint.parts) - cuts.first_layers + 1
    for count in range(1 if settings.placement == "single" else len(cards), 0, -1):
        stages = {tensor: count * settings.nodes // tensor for tensor in range(1, count + 1) if count % tensor == 0}
        if tensors := [tensor for tensor, n in stages.items() if n <= most_stages and cuts.allows(tensor, n)]:
            yield in_rank_order(roomiest(cards, count)), tensors


def _shape(context: int) -> Shape:
    return Shape(context, min(context, BATCH_TOKENS), min(context, BATCH_TOKENS))


def _longest(
    footprint: Footprint, cuts: Cuts, cards: list[Card], tensor: int, wanted: int, settings: Settings
) -> Layout:
    """The longest context that fits, or else the shortest that would do.

    A hybrid model does not start unless each of --max-num-seqs has room for its state. Fewer sequences are tried before
    a shorter context.
    """

    def at(context: int, batch: int) -> Layout:
        shape = replace(_shape(context), batch=batch)
        if footprint.least_picture:
            shape = replace(shape, picture=footprint.least_picture * 8)
        return lay_out(footprint, shape, cuts, cards * settings.nodes, tensor, settings.reserve)

    batches = [1]
    if any(part.state for part in footprint.parts):
        batches = [settings.given_max_batch] if settings.given_max_batch else HYBRID_BATCHES
    batch = next((batch for batch in batches if at(wanted, batch).fits), batches[-1])
    floor = settings.context or min(wanted, SHORTEST)
    return longest_fitting(lambda context: at(context, batch), wanted, floor) or at(floor, batch)


def _write_command(
    plan: VllmPlan, cuts: Cuts, cards: list[Card], has_peers: bool, batch: int | None, settings: Settings
) -> None:
    values = {
        "tensor-parallel-size": plan.tensor,
        "pipeline-parallel-size": len(plan.stages),
        "dtype": plan.dtype,
        "max-model-len": plan.shape.context,
    }
    if batch:
        values["max-num-seqs"] = batch
    plan.flags = [word for name, value in values.items() for word in (f"--{name}", str(value))]
    plan.flags += ["--enable-prompt-tokens-details", "--disable-uvicorn-access-log"]
    for name, value in KEEPS_EVERY_FRAME.items() if cuts.takes_video else ():
        plan.flags += [flag(name), json.dumps(value, separators=(",", ":"))]
    if cuts.reasoning_parser:
        plan.flags += ["--reasoning-parser", cuts.reasoning_parser]
    if cuts.tool_parser:
        plan.flags += ["--enable-auto-tool-choice", "--tool-call-parser", cuts.tool_parser]
    if settings.graphs == "off":
        plan.flags.append("--enforce-eager")
    plan.environment = {"VLLM_NO_USAGE_STATS": "1"} | ({"VLLM_HOST_IP": "127.0.0.1"} if plan.nodes == 1 else {})
    share = usable_share(cards, settings.reserve)
    if cards[0].gpu == "cpu":  # the flag then applies to host memory, which vLLM would else fill with its cache
        share = min(share, round((2 * plan.shares[0].planned + HOST_MARGIN) / cards[0].total + 0.005, 2))
    plan.flags += ["--gpu-memory-utilization", str(share)]
    if cards[0].gpu != "cpu":
        plan.environment["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
        plan.environment["CUDA_VISIBLE_DEVICES"] = ",".join(card.mig_id or str(card.gpu) for card in cards)
    if len(set(plan.stages)) > 1:
        plan.environment["VLLM_PP_LAYER_PARTITION"] = ",".join(map(str, plan.stages))
    if not cuts.cuts_tower(plan.tensor):
        plan.flags += ["--mm-encoder-tp-mode", "data"]
    if len(cards) > 1 and not has_peers:
        plan.flags.append("--disable-custom-all-reduce")
        plan.environment["NCCL_P2P_DISABLE"] = "1"
    plan.flags += (
        ["--revision", settings.revision, "--tokenizer-revision", settings.revision] if settings.revision else []
    )
    plan.flags += ["--trust-remote-code"] * settings.trust_remote_code
    plan.own_flags = shlex.split(settings.vllm_args)
