"""Tests at load that a model without a family runs, and that chunks and a kept cache change none of its answers."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...conversation import Message
from ...errors import UserError, gist
from ...families.footprint import measure
from ...families.generic import TRIAL_SIDE, TRIAL_TEXT, Clip, Generic
from ...notes import Note, Text
from ...placement.plan import Plan, tally
from ...placement.planner import longest_fitting, say_lowered
from ...planning import remarks
from ...results import Kind
from .. import memory
from ..noise import agrees
from .reuse import Prepared, common_length
from .runner import GenericRunner

TOKENS, CHUNKS = 2, 3
TOLERANCES = {"float32": 0.001, "float16": 0.03, "bfloat16": 0.15}  # of the logits' spread, after all the layers
SHORTEST, FOR_TWO_PICTURES = 256, 4096  # contexts
FOLLOW_UP: list[Message[Any]] = [Message("assistant", ("A test",)), Message("user", ("Why?",))]
Conversation = list[Message[Clip]]
log = logging.getLogger(__name__)


def opening_of(ids: list[int], followed: list[int]) -> int:
    """Counts the last tokens of a prompt that the prompt of a follow-up does not begin with. It is at least one."""
    return max(1, len(ids) - common_length(ids, followed))


def prove(runner: GenericRunner) -> None:
    """Refuses a model that fails on its processor's inputs. If it fails only on video, it gets that as pictures."""
    family = runner.family
    if family.sees == "nothing":
        _try(runner, [Message("user", (TRIAL_TEXT,))])
        return
    _try(runner, _question(family, "image", runner.plan))
    if family.takes_video:
        try:
            _try(runner, _question(family, "video", runner.plan))
        except UserError as error:
            log.warning("Videos will be shown as pictures: %s", error)
            family.takes_video = False


def _question(family: Generic, kind: Kind, plan: Plan) -> Conversation:
    """Two pictures show whether the tower can take them one at a time. A short context gets one."""
    if kind == "video":
        return family.blank(kind, TRIAL_SIDE, TRIAL_SIDE, 2 * family.frame_group)
    if not family.chunked or family.sees == "one picture" or plan.shape.context < FOR_TWO_PICTURES:
        return family.blank(kind, TRIAL_SIDE, TRIAL_SIDE, 1)
    [both] = family.blank(kind, TRIAL_SIDE, TRIAL_SIDE, 2)[0].attachments
    first, second = (Clip([frame]) for frame in both.frames)
    return [Message("user", (first, "And:", second, TRIAL_TEXT))]


def _try(runner: GenericRunner, question: Conversation) -> None:
    family = runner.family.untiled() or runner.family
    inputs, _ = family.inputs([*question, *FOLLOW_UP] if family.chunked else question)
    if inputs["input_ids"].shape[1] + TOKENS > runner.plan.shape.context:  # the plan has no room for it
        return
    try:
        expected, output = _logits(lambda choose: runner.generate(inputs, TOKENS, choose))
    except Exception as error:
        _raise_if_the_cards_failed(error)
        raise family.cannot_run(gist(error)) from error
    if not expected or output[-len(expected) :] != [int(one.argmax()) for one in expected]:
        raise family.cannot_run(Text("it does not write one token after another"))
    if family.chunked and (cause := _chunks_differ(runner, family, question, Prepared(inputs), expected)):
        _do_without_chunks(runner, cause)


def _logits(generate: Callable[..., list[int]], like: list[Tensor] | None = None) -> tuple[list[Tensor], list[int]]:
    """Gives each step's logits, and the tokens. Those are the likeliest, by `like` if that is given."""
    seen: list[Tensor] = []

    def choose(scores: Tensor) -> int:
        seen.append(scores.cpu())
        return int((like or seen)[len(seen) - 1].argmax())

    output = generate(choose)
    return seen, output


def _chunks_differ(
    runner: GenericRunner, family: Generic, question: Conversation, whole: Prepared, expected: list[Tensor]
) -> str:
    """Reads the question in chunks, and then goes on to the follow-up from its cache."""

    def answer(prompt: Prepared, size: int) -> list[Tensor]:
        prefill = runner.prefill_for(prompt, size)
        return _logits(lambda choose: runner.generate_in_chunks(prefill, len(expected), choose), expected)[0]

    try:
        asked, followed = family.text_ids(question), family.text_ids([*question, *FOLLOW_UP])
        first = Prepared(family.inputs(question)[0], unexpanded=asked, opening=opening_of(asked, followed))
        first = runner.with_features(first, slice_patches=1)
        size = len(first.ids) // CHUNKS + 1
        answer(first, size)
        second = first.with_text(family, followed, 1)
        if second and second.ids != whole.ids:
            return Text("its processor changes the text around a picture")
        got = answer(second or runner.with_features(whole), size)
    except Exception as error:  # a model's own code may refuse in many ways
        _raise_if_the_cards_failed(error)
        log.debug("Reading in chunks failed", exc_info=True)
        return gist(error)
    finally:
        runner.kept = None
    tolerance = TOLERANCES[runner.plan.dtype]
    is_same = all(_agree(one, other, tolerance) for one, other in zip(got, expected, strict=False))
    return "" if is_same else Text("it gave another result than the plain path")


def _agree(got: Tensor, expected: Tensor, tolerance: float) -> bool:
    """Leaves out the tokens that a generation config bans, and the offset that no choice depends on."""
    allowed = expected[0] > -1e20
    got, expected = (one[:, allowed] - one[:, allowed].mean() for one in (got, expected))
    return agrees(got, expected, tolerance)


def _raise_if_the_cards_failed(error: Exception) -> None:
    if isinstance(error, torch.OutOfMemoryError) or memory.is_fault(error):
        raise error


def _do_without_chunks(runner: GenericRunner, cause: str) -> None:
    """A whole prompt takes more memory than a chunk. The weights stay where they are, so the context may fall."""
    family, plan = runner.family, runner.plan
    family.may_chunk = False
    footprint = measure(family, plan.dtype, plan.kernels).at(plan.quantize)
    cards, wanted = [share.card for share in plan.shares], plan.shape.context

    def at(context: int) -> Plan:
        shape = footprint.shape(context)
        shares = tally(footprint, shape, plan.assignment, cards, plan.shares[0].reserve)
        return replace(plan, footprint=footprint, shape=shape, shares=shares)

    floor = min(wanted, SHORTEST)
    whole = longest_fitting(at, wanted, floor) or at(floor)
    plan.footprint, plan.shape, plan.shares = whole.footprint, whole.shape, whole.shares
    plan.notes = [remarks.no_family(plan) if note.code == "no_family" else note for note in plan.notes]
    plan.notes.append(Note("Prompts are read whole, since a test of chunks failed: {cause}.", "no_chunks", cause=cause))
    if plan.shape.context < wanted:
        plan.notes.append(say_lowered(wanted, plan.shape.context))
