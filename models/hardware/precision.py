"""Which number format and which attention kernel suit the model and every card."""

import importlib.util

from ..errors import UserError
from ..notes import Note
from ..settings import Dtype, Settings
from .cards import Card, label


def choose_dtype(settings: Settings, cards: list[Card], left_to_others: str) -> tuple[Dtype, list[Note]]:
    """`left_to_others` is the checkpoint's method if gptqmodel or vLLM runs it, whose kernels may need float16."""
    old = next((card for card in cards if not card.native_bfloat16), None)
    if settings.dtype == "bfloat16" and old and old.gpu != "cpu":
        raise UserError("{card} has no native bfloat16.[ Use {@dtype:auto} or {@dtype:float16}.]", card=label(old.gpu))
    if settings.dtype != "auto":
        return settings.dtype, []
    if left_to_others in ("awq", "gptq"):
        note = Note("Using float16, in which {method} checkpoints are made.", "dtype", method=left_to_others.upper())
        return "float16", [note]
    if old is None:
        return "bfloat16", []
    dtype: Dtype = "float32" if old.gpu == "cpu" else "float16"
    return dtype, [Note("Using {dtype}: {card} has no native bfloat16.", "dtype", dtype=dtype, card=label(old.gpu))]


def choose_attention(
    settings: Settings, cards: list[Card], dtype: Dtype, supports_flash: bool
) -> tuple[str, list[Note]]:
    """Chooses the attention as far as that can be done without the cards. The loader still makes a trial call."""
    if settings.attention == "sdpa" or (settings.attention == "auto" and cards[0].gpu == "cpu"):
        return "sdpa", []
    if not supports_flash:
        return "sdpa", [Note("Attention uses SDPA: this model does not support flash-attn.", "sdpa", "routine")]
    if any(card.gpu == "cpu" or not card.native_bfloat16 for card in cards):
        return "sdpa", [
            Note("Attention uses SDPA: flash-attn needs every card to be Ampere or newer.", "sdpa", "routine")
        ]
    if dtype == "float32":
        return "sdpa", [Note("Attention uses SDPA: flash-attn does not take float32.", "sdpa", "routine")]
    if importlib.util.find_spec("flash_attn") is None:
        return "sdpa", [
            Note("Attention uses SDPA: flash-attn is not installed (`make flash` builds it).", "sdpa", "routine")
        ]
    return "flash", []
