"""Finds the place of each of a checkpoint's tensors, and which of them make up each of a model's matrices."""

import functools
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..checkpoints.files import read_tensors
from ..checkpoints.formats import Format, method_of
from ..checkpoints.matrices import StoredMatrix, stored_gptq_format, with_matrices
from .draft_head import PREFIX
from .names import Names

ONE_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.weight")
Piece = Tensor | StoredMatrix


@dataclass
class SavedMatrix:
    """A matrix, or a stack of experts' matrices, as the runs of its rows that the files hold."""

    shape: tuple[int, ...]
    keys: list[str]
    pieces: list[Piece]

    def __getitem__(self, index: Any) -> Tensor:
        """The plain weights, for `from_pretrained`."""
        return torch.cat([piece[...] for piece in self.pieces]).view(self.shape)[index]

    @property
    def is_quantized(self) -> bool:
        return any(isinstance(piece, StoredMatrix) for piece in self.pieces)

    @property
    def format(self) -> Format | None:
        """The one format in which all its pieces can stay packed, if there is one."""
        formats = {piece.format if isinstance(piece, StoredMatrix) else None for piece in self.pieces}
        found = formats.pop() if len(formats) == 1 else None
        return None if found and found.is_reordered and len(self.pieces) > 1 else found


class Weights:
    def __init__(
        self,
        files: list[Path],
        quantization_config: dict[str, Any],
        names: Names,
        text_prefix: str,
        is_in_draft_head: Callable[[str], bool],
    ) -> None:
        saved = read_tensors(files)
        # A draft head's tensors are kept apart, so that nothing that is wrong with them costs the model.
        self.draft_head = {key: saved.pop(key) for key in list(saved) if is_in_draft_head(key)}
        loadable = names.loadable(saved, text_prefix)
        self._names = names
        self.stored = {loadable[key]: one for key, one in saved.items() if not self._is_idle_bias(loadable[key], one)}
        self.is_as_saved = self.stored.keys() == saved.keys()  # so that transformers can read the files itself
        self.quantization_config = dict(quantization_config)
        if method_of(quantization_config) == "gptq":
            self.quantization_config["checkpoint_format"] = stored_gptq_format(self.stored, quantization_config)

    def _is_idle_bias(self, key: str, tensor: Tensor) -> bool:
        """AutoGPTQ saves a bias of zeros for each layer that has none."""
        return key.endswith(".bias") and not self._names.tensor(key) and not tensor.any() and self._has_layer(key)

    def _has_layer(self, key: str) -> bool:
        layer = key.rpartition(".")[0]
        return bool(self._names.module(layer) or ONE_EXPERT.fullmatch(f"{layer}.weight"))

    @functools.cached_property
    def activation_scales(self) -> dict[str, Tensor]:
        """Maps each activation function whose output AWQ divides to the divisors."""
        owners = (key.removesuffix(".scales") for key in self.stored if key.endswith(".scales"))
        modules = {owner: self._names.any_module(owner) for owner in owners if f"{owner}.qweight" not in self.stored}
        return {
            module: self.stored[f"{owner}.scales"]
            for owner, module in modules.items()
            if module and not any(name.startswith(f"{module}.") for name in self._names.tensors)
        }

    @functools.cached_property
    def tensors(self) -> dict[str, Any]:
        """Has the stored tensors, with one `StoredMatrix` in place of those of each quantized matrix."""
        return with_matrices(self.stored, self.quantization_config) if self.quantization_config else self.stored

    @functools.cached_property
    def matrices(self) -> dict[str, SavedMatrix]:
        """Has the matrices by their names in the model. One that is not whole in the files is left out."""
        return _matrices(self.tensors, self._names.tensors, self._names.tensor)

    def draft_head_as(self, places: dict[str, Tensor]) -> dict[str, Piece | SavedMatrix]:
        """Gives the draft head's weight for each of these places. Raises if one is missing or has another shape."""
        tensors: dict[str, Any] = {PREFIX.sub("", key, 1): tensor for key, tensor in self.draft_head.items()}
        if self.quantization_config:
            tensors = with_matrices(tensors, self.quantization_config)
        found = tensors | _matrices(tensors, places, lambda name: name if name in places else None)
        for name, place in places.items():
            if name not in found or tuple(found[name].shape) != place.shape:
                raise ValueError(f"mtp.{name} is missing, or has another shape")
        return found

    def state_dict(self, without: dict[str, Format]) -> dict[str, Any]:
        """Gives `from_pretrained` the tensors. It unpacks each quantized matrix on the host as it reads it."""
        taken = {key for name in without for key in self.matrices[name].keys}
        found = {key: tensor for key, tensor in self.tensors.items() if key not in taken}
        for name, matrix in self.matrices.items():
            if len(matrix.keys) > 1 and name not in without:  # transformers cannot stack every model's experts
                found |= dict.fromkeys(matrix.keys) | {name: matrix}
        return {key: tensor for key, tensor in found.items() if tensor is not None}


def _matrices(
    tensors: dict[str, Any], places: dict[str, Tensor], place_of: Callable[[str], str | None]
) -> dict[str, SavedMatrix]:
    keys: dict[str | None, list[tuple[int, str, str]]] = defaultdict(list)
    stacks: dict[str, str | None] = {}
    for key in (key for key, tensor in tensors.items() if len(tensor.shape) > 1):
        if expert := ONE_EXPERT.fullmatch(key):
            stack = f"{expert[1]}.{'down' if expert[3] == 'down' else 'gate_up'}_proj"
            if stack not in stacks:
                stacks[stack] = place_of(stack)
            keys[stacks[stack]].append((int(expert[2]), expert[3], key))
        else:
            keys[place_of(key)].append((0, "", key))
    found = {
        name: _gathered(tuple(places[name].shape), [key for *_, key in sorted(own)], tensors)
        for name, own in keys.items()
        if name
    }
    return {name: matrix for name, matrix in found.items() if matrix}


def _gathered(shape: tuple[int, ...], keys: list[str], tensors: dict[str, Any]) -> SavedMatrix | None:
    pieces = [tensors[key] for key in keys]
    if len(shape) == len(pieces[0].shape) == 3:  # Qwen3-VL's stacks are saved with each expert transposed
        pieces = [one if tuple(pieces[0].shape) == shape else one.T for one in pieces[0].unbind()]
    is_whole = all(len(piece.shape) == 2 and piece.shape[1] == shape[-1] for piece in pieces)
    rows = sum(piece.shape[0] for piece in pieces)
    return SavedMatrix(shape, keys, pieces) if is_whole and rows == torch.Size(shape[:-1]).numel() else None
