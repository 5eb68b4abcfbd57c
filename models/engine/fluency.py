"""The last defence against a quantized checkpoint that was misread: does the model still predict ordinary text?"""

import math

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from ..conversation import Message
from ..families.base import ModelInput
from ..notes import Note
from .generic.runner import GenericRunner
from .runner import ModelRunner
from .transfer import activate, put

QUESTION = "What do you know about the week?"
ANSWER = (
    "There are seven days in a week. Most people go to work from Monday to Friday, and they spend the weekend at home "
    "with their family and friends."
)
# In nats a token. SmolLM2-135M and SmolVLM2-256M, rounded to 4 bits, lose 1.9 to 2.4; when misread, 12 to 24.
MOST_LOSS = 6.0
FEWEST_TOKENS = 16  # of the answer, for a verdict


@torch.inference_mode()
def check_fluency(runner: ModelRunner | GenericRunner) -> None:
    """Puts an alarm first in the plan's notes if the model is surprised by a plain answer to a plain question."""
    checkpoint = runner.family.text_checkpoint
    if not checkpoint.stored_as:
        return
    losses = _generated_losses(runner) if isinstance(runner, GenericRunner) else _prefill_losses(runner)
    if len(losses) < FEWEST_TOKENS:
        return
    loss = sum(losses) / len(losses)
    if math.isnan(loss) or loss > MOST_LOSS:
        alarm = Note(
            "{model} does not predict ordinary text, so its answers will be nonsense. Its quantized weights ({method}) "
            "are damaged, or are laid out in a way that is misread here. Download it again, or use another copy.",
            "damaged_weights",
            "alarm",
            model=checkpoint.name,
            method=checkpoint.stored_as,
        )
        runner.plan.notes.insert(0, alarm)


def _loss(logits: Tensor, token: int) -> float:
    return float(cross_entropy(logits.flatten().cpu().float(), torch.tensor(token)))


def _prefill_losses(runner: ModelRunner) -> list[float]:
    """Reads the text as one chunk, and then one token's logits at a time, which is all that the plan has room for."""
    family, shape = runner.family, runner.plan.shape
    prompt = family.tokens([Message("user", (QUESTION,))])[0]
    ids = [*prompt, *family.tokenize(ANSWER)][: min(shape.chunk, shape.context)]
    if not family.causal or len(ids) <= len(prompt):
        return []
    activate(runner.entry)
    cache = runner.new_cache()
    cache.resize(len(ids))
    embeds = family.embed(runner.model, put(torch.tensor([ids]), runner.entry))
    positions = put(family.positions(runner.model, ids, []), runner.entry)
    places = tuple(range(len(prompt) - 1, len(ids) - 1))
    hidden = family.prefill(runner.model, ModelInput(embeds, positions, cache, None, runner.transfers.bring, places))
    rows = runner.transfers.bring(hidden, runner.head).split(1)
    activate(runner.head)
    return [_loss(family.logits(runner.model, row), ids[place + 1]) for row, place in zip(rows, places, strict=True)]


def _generated_losses(runner: GenericRunner) -> list[float]:
    """Makes stock `generate` write the answer. A model that does nothing without a picture cannot be tried."""
    family = runner.family
    if family.sees == "one picture":
        return []
    inputs, _ = family.inputs([Message("user", (QUESTION,))])
    answer, losses = family.tokenize(ANSWER), list[float]()

    def choose(logits: Tensor) -> int:
        token = answer[len(losses)]
        losses.append(_loss(logits, token))
        return token

    if inputs["input_ids"].shape[1] + len(answer) <= runner.plan.shape.context:
        runner.generate(inputs, len(answer), choose)
    return losses
