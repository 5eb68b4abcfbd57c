"""Accounts for the tensors that transformers found no place for: each is applied, named in a note, or refused."""

import re
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from ...checkpoints import manifest
from ...families.base import Family
from ...families.pretrained import say_spare
from ...notes import Note

NAMED_WEIGHTS = 12


class ScaledActivation(nn.Module):
    """Divides an activation by the scales that AWQ has multiplied into the next matrix."""

    scales: Tensor

    def __init__(self, activation: nn.Module, scales: Tensor) -> None:
        super().__init__()
        self.activation = activation
        self.register_buffer("scales", scales)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.activation(inputs).div_(self.scales)


def account_for(model: Any, family: Family, folder: Path) -> list[Note]:
    """Refuses a model that would compute something else without a tensor, and gives a note on the rest."""
    unused = {name for name in model.unused_weights if not family.is_in_draft_head(name)}
    ignored = {name for name in model.ignored_weights if not family.is_in_draft_head(name)}
    for name, scales in (family.weights.activation_scales if family.weights else {}).items():
        if f"{name}.scales" in unused:  # else transformers has applied them
            _scale_activation(model, name, scales)
            unused.remove(f"{name}.scales")
    if needed := sorted(name for name in unused if _is_in_the_forward_pass(name, family)):
        raise say_spare(family.name, needed)
    modules = dict.fromkeys(re.sub(r"\.\d+\..*", ".*", name) for name in sorted(unused | ignored))
    names = [*manifest.unread_weight_files(folder, family.checkpoint.adapter_config is not None), *modules]
    listed = ", ".join(names[:NAMED_WEIGHTS]) + (", …" if len(names) > NAMED_WEIGHTS else "")
    return (
        [Note("These weights of {model} are not used: {names}.", "weights_unused", model=family.name, names=listed)]
        if names
        else []
    )


def _scale_activation(model: Any, name: str, scales: Tensor) -> None:
    """The scales go where the nearest enclosing module has its parameters."""
    owner = name
    while (neighbour := next(model.get_submodule(owner).parameters(), None)) is None:
        owner = owner.rpartition(".")[0]
    placed = scales.to(neighbour.device, copy=True)
    model.set_submodule(name, ScaledActivation(model.get_submodule(name), placed))


def _is_in_the_forward_pass(name: str, family: Family) -> bool:
    """Tells a tensor of a block or of a layer that runs from one of a separate part, such as a value head."""
    if layer := re.match(rf"{re.escape(family.stacks[-1])}\.(\d+)\.", name):
        has_draft_layers = getattr(family.text, "num_nextn_predict_layers", 0)  # which are numbered on from the last
        return f"{family.stacks[-1]}.{layer[1]}" in family.names.modules or not has_draft_layers
    owners = (name[: dot.start()] for dot in re.finditer(r"\.", name))
    return any(
        owner in family.block_lists
        or f"{owner}.weight" in family.names.tensors
        or (owner in family.names.modules and owner.rpartition(".")[2].isdigit())
        for owner in owners
    )
