"""Finds which of a checkpoint's tensors make up each of a model's matrices."""

import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..checkpoints.files import TRAINING_PREFIXES, read_tensors
from ..checkpoints.formats import Format
from ..checkpoints.matrices import StoredMatrix, with_matrices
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


@dataclass
class Weights:
    tensors: dict[str, Any]  # by their names in the files
    matrices: dict[str, SavedMatrix]  # by their names in the model. One that is not whole in the files is left out

    @classmethod
    def read(cls, files: list[Path], quantization_config: dict[str, Any], names: Names) -> "Weights":
        tensors = read_tensors(files)
        tensors = with_matrices(tensors, quantization_config) if quantization_config else tensors
        keys: dict[str | None, list[tuple[int, str, str]]] = defaultdict(list)
        stacks: dict[str, str | None] = {}
        for key in (key for key, tensor in tensors.items() if len(tensor.shape) > 1):
            saved = re.sub("|".join(TRAINING_PREFIXES), "", key)
            if expert := ONE_EXPERT.fullmatch(saved):
                stack = f"{expert[1]}.{'down' if expert[3] == 'down' else 'gate_up'}_proj"
                if stack not in stacks:
                    stacks[stack] = names.tensor(stack)
                keys[stacks[stack]].append((int(expert[2]), expert[3], key))
            else:
                keys[names.tensor(saved)].append((0, "", key))
        found = {
            name: _gathered(tuple(names.tensors[name].shape), [key for *_, key in sorted(own)], tensors)
            for name, own in keys.items()
            if name
        }
        return cls(tensors, {name: matrix for name, matrix in found.items() if matrix})

    def state_dict(self, without: dict[str, Format]) -> dict[str, Any]:
        """For `from_pretrained`, which unpacks each quantized matrix on the host as it reads it."""
        taken = {key for name in without for key in self.matrices[name].keys}
        found = {key: tensor for key, tensor in self.tensors.items() if key not in taken}
        for name, matrix in self.matrices.items():
            if len(matrix.keys) > 1 and name not in without:  # transformers cannot stack every model's experts
                found |= dict.fromkeys(matrix.keys) | {name: matrix}
        return {key: tensor for key, tensor in found.items() if tensor is not None}


def _gathered(shape: tuple[int, ...], keys: list[str], tensors: dict[str, Any]) -> SavedMatrix | None:
    pieces = [tensors[key] for key in keys]
    if len(shape) == len(pieces[0].shape) == 3:  # Qwen3-VL's stacks are saved with each expert transposed
        pieces = [one if tuple(pieces[0].shape) == shape else one.T for one in pieces[0].unbind()]
    is_whole = all(len(piece.shape) == 2 and piece.shape[1] == shape[-1] for piece in pieces)
    rows = sum(piece.shape[0] for piece in pieces)
    return SavedMatrix(shape, keys, pieces) if is_whole and rows == torch.Size(shape[:-1]).numel() else None
