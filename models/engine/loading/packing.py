"""Gives a model the packed layers that the engine reads itself.

transformers loads the model with those layers left empty. Each matrix then goes from the files to its card, and is
brought into its format there, so that it is never on the host or on a card at full size.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.quantizers import HfQuantizer, register_quantizer
from transformers.quantizers.quantizer_bnb_4bit import Bnb4BitHfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ...checkpoints.formats import INT8_ROWS, Format
from ...checkpoints.matrices import StoredMatrix
from ...conversation import Progress
from ...families.weights import Piece, SavedMatrix
from ..packed import Matrix, PackedExperts, PackedLinear
from ..transfer import activate
from .quantizers import import_bitsandbytes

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
    """Reads the packed matrices. With `quantizes` they are rounded to 8 bits, and else kept as they are stored."""
    for done, (name, format) in enumerate(formats.items(), start=1):
        (path, _, own), saved, device = name.rpartition("."), matrices[name], devices[name]
        matrix = Matrix.empty(format, math.prod(saved.shape[:-1]), saved.shape[-1], device)
        pieces = saved.pieces
        if quantizes and len(pieces) == 1:  # a head may be gigabytes
            pieces = list(pieces[0][...].split([part.rows for part in matrix.slices()]))
        for rows, piece in zip(matrix.split([piece.shape[0] for piece in pieces]), pieces, strict=True):
            rows.copy_(_quantized(piece, device) if quantizes else _repacked(piece, device))
        setattr(model.get_submodule(path), "matrix" if own == "weight" else own, matrix)
        report(Progress("load", done, len(formats)))


def _quantized(piece: Piece, device: torch.device) -> Matrix:
    activate(device)
    weights = piece[...].to(torch.float16).to(device).contiguous()
    values, largest, _ = import_bitsandbytes().functional.int8_vectorwise_quant(weights)
    return _int8_rows(values, largest)


def _int8_rows(values: Tensor, largest: Tensor) -> Matrix:
    """bitsandbytes keeps each row's largest magnitude, for which 127 stands."""
    return Matrix(INT8_ROWS, values.shape[1], values, largest.float().div_(127)[:, None])


def _repacked(piece: Piece, device: torch.device) -> Matrix:
    assert isinstance(piece, StoredMatrix) and piece.format
    (rows, columns), format, values = piece.shape, piece.format, piece.numbers(device)
    if piece.order is not None:
        values = values.index_select(1, piece.order.to(device))
    if format.kind == "int4":
        values = nn.functional.pad(values, (0, 1)) if columns % 2 else values
        values = (values[:, 1::2] + 8).bitwise_left_shift_(4).bitwise_or_(values[:, ::2] + 8)
    blocks = torch.arange(0, rows, format.block_rows) // piece.block[0]
    scales, zeros = (None if grid is None else grid[blocks] for grid in (piece.scale_grid(), piece.zero_points()))
    return Matrix(format, columns, values.view(torch.int8), scales, zeros, piece.order)


def adopt_8_bit_layers(model: Any) -> None:
    """Takes over bitsandbytes' int8 rows where they lie. Its own product makes the host wait in every layer."""
    for name, layer in list(model.named_modules()):
        if type(layer).__name__ == "Linear8bitLt" and layer.weight.dtype == torch.int8:
            model.set_submodule(name, packed := _like(layer))
            packed.matrix = _int8_rows(layer.weight.data, layer.weight.SCB.data)
