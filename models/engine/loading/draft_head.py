"""Loads the checkpoint's own draft head, in the model's precision however the files store it."""

import copy
from typing import Any

import torch
from torch import Tensor

from ...errors import gist
from ...families.base import Family
from ...families.draft_head import DraftHead
from ...families.weights import Piece, SavedMatrix
from ...notes import Note
from ...placement.plan import Plan
from .. import memory


@torch.no_grad()
def load_draft_head(family: Family, plan: Plan, model: Any, device: torch.device) -> DraftHead | None:
    """Gives None if the files have no head, or if it is damaged, which a note then says."""
    if not (family.weights and family.weights.draft_head):
        return None
    decoder = model.get_submodule(family.decoder)
    head = family.new_draft_head(decoder.config).to(getattr(torch, plan.dtype)).eval()
    try:
        saved = family.weights.draft_head_as(head.state_dict())
        for name, weight in head.to_empty(device=device).state_dict().items():
            _fill(weight, saved[name], name)
    except Exception as error:  # tensors that do not fit each other fail in many ways
        if isinstance(error, torch.OutOfMemoryError) or memory.is_fault(error):
            raise
        plan.notes.append(
            Note(
                "The checkpoint's draft head is damaged, so answers come without it ({cause}).",
                "no_draft_head",
                cause=gist(error),
            )
        )
        return None
    head.shift_norms()
    head.rotary_emb = copy.deepcopy(decoder.rotary_emb).cpu().to(device)  # a direct copy may arrive corrupted
    return head


def _fill(weight: Tensor, saved: Piece | SavedMatrix, name: str) -> None:
    """A stack of experts is unpacked on the host one matrix at a time."""
    pieces = saved.pieces if isinstance(saved, SavedMatrix) else [saved]
    rows = weight.flatten(0, 1) if weight.dim() == 3 else weight
    for target, piece in zip(rows.split([piece.shape[0] for piece in pieces]), pieces, strict=True):
        plain = piece[...].to(weight.dtype)
        if not all(bound.isfinite() for bound in plain.aminmax()):
            raise ValueError(f"mtp.{name} is not finite")
        target.copy_(plain)
