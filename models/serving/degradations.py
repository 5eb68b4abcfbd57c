"""What a model has lost by being loaded again, with the same settings, into less memory."""

from ..notes import Note
from ..placement.plan import Plan

BITS = {"4bit": 4, "8bit": 8, "float16": 16, "bfloat16": 16, "float32": 32}


def degradations(first: Plan | None, now: Plan | None) -> list[str]:
    """Notes for the log and for every reply."""
    if first is None or now is None or now == first:
        return []
    if now.model != first.model:
        note = Note(
            "The free memory had changed when the model was loaded again, so it is now {now}, and not {before}.",
            "degraded",
            now=now.model,
            before=first.model,
        )
        return [note]
    notes: list[str] = []
    if BITS[_precision(now)] < BITS[_precision(first)]:
        notes.append(
            Note(
                "Less memory was free when the model was loaded again, so it now runs in {now}, and not in {before}. "
                "Answers may differ.",
                "degraded",
                now=_precision(now),
                before=_precision(first),
            )
        )
    if now.shape.context < first.shape.context:
        notes.append(
            Note(
                "Less memory was free when the model was loaded again, so its context is now {now:,} tokens, "
                "and not {before:,}.",
                "degraded",
                now=now.shape.context,
                before=first.shape.context,
            )
        )
    return notes


def _precision(plan: Plan) -> str:
    return plan.dtype if plan.quantize == "none" else plan.quantize
