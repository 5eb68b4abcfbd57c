"""The footprints of the listed models, measured ahead, since measuring one takes seconds of importing torch.

`make docs` writes them to measurements.zip, which has a file of JSON for each model. A test fails while it is outdated.
"""

import functools
import json
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from ..checkpoints.catalogue import MODELS
from ..checkpoints.checkpoint import Checkpoint
from ..placement.footprint import Footprint
from ..settings import Dtype

ARCHIVE = Path(__file__).with_suffix(".zip")
# The precision, and whether the kernels run, on cards since Ampere and on older ones.
VARIANTS: list[tuple[Dtype, bool]] = [("bfloat16", True), ("float16", False)]
Measured = Mapping[tuple[Dtype, bool], Footprint]


@functools.cache
def _adapter() -> TypeAdapter[list[Footprint]]:
    return TypeAdapter(list[Footprint])


def as_json(footprints: list[Footprint]) -> bytes:
    """The sizes of single tensors are left out. Only loading and a device map need them."""
    parts = {"__all__": {"tensors"}}
    left_out: Any = {"__all__": {"parts": parts, "quantized": {"__all__": parts}}}
    return _adapter().dump_json(footprints, exclude=left_out, exclude_defaults=True)


def stored(model: str) -> bytes:
    with zipfile.ZipFile(ARCHIVE) as archive:
        return archive.read(f"{model}.json")


@functools.cache
def _read(model: str) -> Measured:
    return {(one.dtype, one.kernels): one for one in _adapter().validate_json(stored(model))}


def measured(checkpoint: Checkpoint) -> Measured:
    """Gives a listed model's footprints, or none for any other checkpoint, and for a copy that has been changed."""
    listed = MODELS.get(checkpoint.source)
    if not listed or checkpoint.folder or checkpoint.base:
        return {}
    is_stretched = '"factor"' in json.dumps(checkpoint.config)
    is_packed_alike = ("quantization_config" in listed) == ("quantization_config" in checkpoint.config)
    is_as_listed = is_packed_alike and not is_stretched and _agrees(listed, checkpoint.config)
    return _read(checkpoint.source) if is_as_listed else {}


def _agrees(listed: Any, given: Any) -> bool:
    """Whether a config has the listed values, wherever it states them. Older ones have no part for the text."""
    if not (isinstance(listed, dict) and isinstance(given, dict)):
        return bool(listed == given)
    given = {"text_config": given | {"model_type": listed.get("text_config", {}).get("model_type")}} | given
    return all(_agrees(value, given[key]) for key, value in listed.items() if key in given)
