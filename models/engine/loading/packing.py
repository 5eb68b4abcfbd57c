"""Gives a model the packed layers that the engine reads itself.

transformers loads the model with those layers left empty. Each matrix then goes from the files to its card, and is
brought into its format there, so that it is never on the host or on a card at full size.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from transformers.quantizers import HfQuantizer, register_quantizer
from transformers.quantizers.quantizer_bnb_4bit import Bnb4BitHfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ...checkpoints.formats import Format
from ...checkpoints.matrices import StoredMatrix
from ...conversation import Progress
from ...families.weights import Piece, SavedMatrix
from ..packed import Matrix, PackedExperts, PackedLinear
from ..transfer import activate
from .rounding import int8_rows, pack_nibbles, rounded

METHOD, BESIDE_4_BITS = "shardchat", "shardchat_beside_4_bits"


def leave_empty(modules: list[str], config: Any = None) -> Any:
    """A `quantization_config` by which transformers loads no matrix of these modules. `config` is one for 4 bits."""
    method, config = (BESIDE_4_BITS, config) if config else (METHOD, QuantizationConfigMixin(METHOD))
    config.quant_method, config.empty_modules = method, modules
    return config


@register_quantizer(METHOD)
class _Emptier(HfQuantizer):
    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        super()._process_model_before_weight_loading(model, **options)
        for name in self.quantization_config.empty_modules:
            old = model.get_submodule(name)
            model.set_submodule(name, _like(old) if isinstance(old, nn.Linear) else PackedExperts(old))

    is_trainable = False

    def is_serializable(self) -> bool:
        return False


@register_quantizer(BESIDE_4_BITS)
class _EmptierBeside4Bits(_Emptier, Bnb4BitHfQuantizer):
    pass


def _like(layer: Any) -> PackedLinear:
    return PackedLinear(layer.in_features, layer.out_features, layer.bias)


def fill(
    model: Any,
    matrices: dict[str, SavedMatrix],
    formats: dict[str, Format],
    devices: dict[str, torch.device],
    quantizes: bool,
    report: Callable[[Progress], None],
) -> None:
    """Reads the packed matrices. With `quantizes` they are rounded, and else kept as they are stored.

    A module that has a matrix already, as offloaded experts do, gets it filled where it lies.
    """
    for done, (name, format) in enumerate(formats.items(), start=1):
        (path, _, own), saved, device = name.rpartition("."), matrices[name], devices[name]
        module, field = model.get_submodule(path), "matrix" if own == "weight" else own
        if not hasattr(module, field):
            setattr(module, field, Matrix.empty(format, math.prod(saved.shape[:-1]), saved.shape[-1], device))
        matrix, pieces = getattr(module, field), saved.pieces
        if quantizes and len(pieces) == 1:  # a head may be gigabytes
            pieces = list(pieces[0][...].split([part.rows for part in matrix.slices()]))
        activate(device)
        for rows, piece in zip(matrix.split([piece.shape[0] for piece in pieces]), pieces, strict=True):
            if format.kind == "plain":
                rows.values.copy_(piece[...])
            else:
                rows.copy_(rounded(piece[...].to(device), format) if quantizes else _repacked(piece, device))
        report(Progress("load", done, len(formats)))


def _repacked(piece: Piece, device: torch.device) -> Matrix:
    assert isinstance(piece, StoredMatrix) and piece.format
    (rows, columns), format, values = piece.shape, piece.format, piece.numbers(device)
    if piece.order is not None:
        values = values.index_select(1, piece.order.to(device))
    if format.kind == "int4":
        values = pack_nibbles(values)
    blocks = torch.arange(0, rows, format.block_rows) // piece.block[0]
    scales, zeros = (None if grid is None else grid[blocks] for grid in (piece.scale_grid(), piece.zero_points()))
    return Matrix(format, columns, values.view(torch.int8), scales, zeros, piece.order)


def adopt_8_bit_layers(model: Any) -> None:
    """Takes over bitsandbytes' int8 rows where they lie. Its own product makes the host wait in every layer."""
    for name, layer in list(model.named_modules()):
        if type(layer).__name__ == "Linear8bitLt" and layer.weight.dtype == torch.int8:
            model.set_submodule(name, packed := _like(layer))
            packed.matrix = int8_rows(layer.weight.data, layer.weight.SCB.data)
