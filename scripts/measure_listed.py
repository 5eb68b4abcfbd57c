"""Measures the listed models, and writes models/planning/measurements.zip: `make docs`."""

import zipfile

from models.checkpoints.catalogue import MODELS
from models.checkpoints.checkpoint import Checkpoint
from models.families import family_of
from models.families.footprint import measure
from models.planning.measurements import ARCHIVE, VARIANTS, as_json


def measurements_of(model: str) -> bytes:
    """Without the kernels, who reads a quantized checkpoint depends on what is installed, so that is not measured."""
    family = family_of(Checkpoint(model, MODELS[model], None))
    variants = [(dtype, kernels) for dtype, kernels in VARIANTS if kernels or not family.checkpoint.stored_as]
    return as_json([measure(family, dtype, kernels) for dtype, kernels in variants])


def main() -> None:
    with zipfile.ZipFile(ARCHIVE, "w") as archive:
        for model in MODELS:
            undated = zipfile.ZipInfo(f"{model}.json")  # so that the same measurements give the same file
            archive.writestr(undated, measurements_of(model), zipfile.ZIP_DEFLATED, compresslevel=9)


if __name__ == "__main__":
    main()
