"""What a model has lost by being loaded again, with the same settings, into less memory."""

from ..placement.plan import Plan
from ..utils.i18n import Text

BITS = {"4bit": 4, "8bit": 8, "float16": 16, "bfloat16": 16, "float32": 32}


def degradations(first: Plan | None, now: Plan | None) -> list[str]:
    """Notes for the log and for every reply."""
    if first is None or now is None or now == first:
        return []
    if now.model != first.model:
        note = Text(
            "The free memory had changed when the model was loaded again, so it is now {now}, and not {before}.",
            now=now.model,
            before=first.model,
        )
        return [note]
    notes: list[str] = []
    if BITS[_precision(now)] < BITS[_precision(first)]:
        notes.append(
            Text(
                "Less memory was free when the model was loaded again, so it now runs in {now}, and not in {before}. "
                "Answers may differ.",
                now=_precision(now),
                before=_precision(first),
            )
        )
    if now.shape.context < first.shape.context:
        notes.append(
            Text(
                "Less memory was free when the model was loaded again, so its context is now {now:,} tokens, "
                "and not {before:,}.",
                now=now.shape.context,
                before=first.shape.context,
            )
        )
    return notes


def _precision(plan: Plan) -> str:
    return plan.dtype if plan.quantize == "none" else plan.quantize
