"""Tells one model's files from another's, wherever they lie and whatever they are called."""

import hashlib
from collections.abc import Iterator
from pathlib import Path

from ..utils.units import MIB
from .checkpoint import Checkpoint
from .files import ADAPTER_WEIGHTS, TRAINED_BESIDE, weight_files
from .manifest import ESSENTIAL
from .processor_files import VOCABULARIES

LARGEST_HASHED = 64 * MIB  # reading larger files would take as long as loading them


def files_fingerprint(*checkpoints: Checkpoint | None) -> str:
    """Digests the weights, the adapter, the configs and the tokenizer of each checkpoint and of its base."""
    digest = hashlib.sha256()
    for checkpoint in filter(None, (one for given in checkpoints if given for one in (given, given.base))):
        for line in _describe(checkpoint):
            digest.update(line.encode(errors="replace"))
    return digest.hexdigest()


def _describe(checkpoint: Checkpoint) -> Iterator[str]:
    """A large file is known by the hub's commit, or else by the time at which it was written."""
    if (folder := checkpoint.folder or checkpoint.snapshot) is None:
        return
    patterns = (*ESSENTIAL, *VOCABULARIES, *ADAPTER_WEIGHTS, *TRAINED_BESIDE)
    for file in sorted({*weight_files(folder), *(file for pattern in patterns for file in folder.glob(pattern))}):
        if file.is_file():
            status = file.stat()
            content = _hash(file) if status.st_size <= LARGEST_HASHED else checkpoint.commit or status.st_mtime_ns
            yield f"{file.name} {status.st_size} {content}\n"


def _hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
