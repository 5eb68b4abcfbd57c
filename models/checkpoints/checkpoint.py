"""A model's files, in a folder or on the hub."""

import functools
import json
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..errors import UserError, gist
from . import disk, evidence, gguf, hub, manifest
from .catalogue import MODELS
from .files import ADAPTER_CONFIG, CONFIG, WEIGHTS, read_json, weight_files
from .formats import method_of
from .hub import Report
from .manifest import Needs
from .processor_files import has_tokenizer

KERNEL_PACKAGES = {"bitsandbytes": ["bitsandbytes"], "gptq": ["gptqmodel", "optimum"], "awq": ["gptqmodel"]}
Reader = Callable[[str, str | None], "Checkpoint"]  # from a source and a revision


@dataclass(frozen=True)
class Checkpoint:
    source: str
    config: dict[str, Any]  # of an adapter, its base's
    folder: Path | None  # None for a hub id, unless it is found outside the hub's cache
    snapshot: Path | None = None  # the cache's folder, or its copy, for the commit that `config` came from
    adapter_config: dict[str, Any] | None = None
    base: "Checkpoint | None" = None  # has the weights under an adapter, and any tokenizer or processor that is lacking

    @classmethod
    def find(
        cls, source: str, revision: str | None = None, base_model: str | None = None, model_dir: str | None = None
    ) -> "Checkpoint":
        """Reads the config alone: a plan needs no weights. The hub is asked only for what is not on the disk."""
        read = functools.partial(_read, model_dir=model_dir)
        return _with_base(read(source, revision), base_model, read)

    @classmethod
    def outline(
        cls, source: str, revision: str | None = None, base_model: str | None = None, model_dir: str | None = None
    ) -> "Checkpoint":
        """Enough to plan with, though not to load. For a listed model that asks nothing of the network."""
        read = functools.partial(_read, model_dir=model_dir, to_load=False)
        return _with_base(read(source, revision), base_model, read)

    @property
    def name(self) -> str:
        return disk.name_of(self.folder) if self.folder else self.source.rpartition("/")[2]

    @property
    def commit(self) -> str | None:
        return self.snapshot.name if self.snapshot else None

    @property
    def whole(self) -> "Checkpoint":
        """The checkpoint that has all the model's weights."""
        return self.base if self.base and self.adapter_config is not None else self

    @functools.cached_property
    def tensor_files(self) -> dict[str, Path]:
        return evidence.tensor_files(self.weights_at_hand())

    @functools.cached_property
    def quantization_config(self) -> dict[str, Any]:
        return evidence.quantization_config(self.config, self.whole.folder or self.whole.snapshot, self.tensor_files)

    def model_config(self) -> dict[str, Any]:
        return evidence.model_config(self.config, self.tensor_files)

    @property
    def stored_as(self) -> str:
        """The method by which the files are quantized, or ""."""
        return method_of(self.quantization_config)

    def weights_at_hand(self) -> list[Path]:
        """The whole model's weight files, if they need no download."""
        folder = self.whole.folder or self.whole.snapshot
        return weight_files(folder) if folder else []

    def fetch_files(self, report: Report) -> Path:
        """This checkpoint's own folder, with its small files and an adapter's weights."""
        is_adapter = self.adapter_config is not None
        return self._complete(Needs(weights=False, adapter=is_adapter, tokenizer=not self.base), report)

    def fetch(self, report: Report, tokenizer: bool = True) -> Path:
        """The folder with the whole model's weights, downloaded if need be, in one format only."""
        return self.whole._complete(Needs(tokenizer=tokenizer and not self.base), report)

    def _complete(self, needs: Needs, report: Report) -> Path:
        if self.folder:
            return self.folder
        assert self.snapshot, "an outline cannot be fetched"
        return hub.complete(self.source, self.snapshot, needs, report)


def fetch_all(checkpoint: Checkpoint, language_model: Checkpoint | None, report: Report) -> list[Path]:
    """Downloads all that loading will read. Gives the folders of the model's weights and its language model's."""
    if checkpoint.base:
        checkpoint.fetch_files(report)
    folders = [checkpoint.fetch(report, tokenizer=not language_model)]
    if checkpoint.base:
        checkpoint.base.fetch_files(report)
    return [*folders, language_model.fetch(report)] if language_model else folders


def pull(source: str, revision: str | None, base_model: str | None, report: Report) -> list[Checkpoint]:
    """Brings a model and its base up to date in the hub's cache, and gives those that come from there.

    Until the new commits are whole, the old ones are what loads.
    """
    fetched: list[tuple[Checkpoint, str | None]] = []

    def read(source: str, revision: str | None) -> Checkpoint:
        if os.path.exists(os.path.expanduser(source)):
            return _read(source, revision)
        fetched.append((_in_folder(source, None, hub.download_configs(source, revision)), revision))
        return fetched[-1][0]

    disk.check_whole(fetch_all(_with_base(read(source, revision), base_model, read), None, report)[0])
    for checkpoint, named in fetched:
        assert checkpoint.snapshot
        disk.remember(checkpoint.snapshot, named)
    return [checkpoint for checkpoint, _ in fetched]


def _read(source: str, revision: str | None, model_dir: str | None = None, to_load: bool = True) -> Checkpoint:
    """One folder or repository. An adapter's `config` is left empty."""
    path = Path(os.path.expanduser(source))
    if os.path.isfile(path) and gguf.is_gguf_file(path):
        raise gguf.refusal(source)
    if os.path.isdir(path):
        return _read_folder(source, path, revision)
    try:
        folder, snapshot = disk.find(source, revision, model_dir)
    except (OSError, ValueError):  # no folder can have that name, and the hub's client says why
        folder = snapshot = None
    if folder:
        return _in_folder(source, folder, folder if folder.parent.name == "snapshots" else None)
    if model_dir and os.path.isdir(path := Path(model_dir).expanduser() / source):
        return _read_folder(source, path, revision)
    if not snapshot and not to_load and source in MODELS and not revision:
        return Checkpoint(source, MODELS[source], None)
    if snapshot and (listed := manifest.listing(snapshot)):
        gguf.refuse_if_only_gguf(source, list(listed))
        if ADAPTER_CONFIG in listed and not (snapshot / ADAPTER_CONFIG).is_file():
            snapshot = None
    elif snapshot and to_load and not disk.is_whole(snapshot) and not has_tokenizer(snapshot):
        snapshot = None  # only the hub can tell what else there is, such as an adapter beside the config
    return _in_folder(source, None, snapshot or hub.download_configs(source, revision))


def _read_folder(source: str, folder: Path, revision: str | None) -> Checkpoint:
    if disk.is_cache_folder(folder):
        if snapshot := disk.snapshot_in(folder, revision):
            return _in_folder(source, snapshot, snapshot)
        raise UserError(
            "{model} has no snapshot of '{revision}' with a config.[ Name another with {@revision}, or, if its links "
            "lead nowhere, copy it again with `cp -rL`.]",
            model=source,
            revision=revision or disk.MAIN,
        )
    if revision:
        raise UserError("{model} is a folder, which has no revisions.[ Leave out {@revision}.]", model=source)
    if not weight_files(folder):
        gguf.refuse_if_only_gguf(source, [file.name for pattern in ("*", "*/*") for file in folder.glob(pattern)])
    return _in_folder(source, folder, None)


def _in_folder(source: str, folder: Path | None, snapshot: Path | None) -> Checkpoint:
    files = folder or snapshot
    assert files
    adapter_config = read_json(files / ADAPTER_CONFIG) if (files / ADAPTER_CONFIG).is_file() else None
    config = _read_config(source, files) if adapter_config is None else {}
    return Checkpoint(source, config, folder, snapshot, adapter_config)


def _with_base(checkpoint: Checkpoint, base_model: str | None, read: Reader) -> Checkpoint:
    base = read(base_model, None) if base_model else None
    if checkpoint.adapter_config is None:
        return replace(checkpoint, base=base)
    base = base or _base_of(checkpoint, checkpoint.adapter_config, read)
    if base.adapter_config is not None:
        raise UserError("{base} is an adapter too.[ Name a whole model with {@base_model}.]", base=base.source)
    return replace(checkpoint, config=base.config, base=base)


def _base_of(adapter: Checkpoint, config: dict[str, Any], read: Reader) -> Checkpoint:
    """The whole model that lies beside the adapter, or else the one that its config names."""
    source, folder = adapter.source, adapter.folder or adapter.snapshot
    assert folder
    names = (manifest.listing(folder) or {}) if (folder / CONFIG).exists() else {}
    if weight_files(folder) or any(name.startswith(WEIGHTS) for name in names):
        return replace(adapter, config=_read_config(source, folder), adapter_config=None)
    if not (named := str(config.get("base_model_name_or_path") or "")):
        raise UserError("The adapter {model} does not name its base.[ Name it with {@base_model}.]", model=source)
    local = next((path for path in (os.path.expanduser(named), folder / named) if os.path.isdir(path)), None)
    try:
        return read(str(local), None) if local else read(named, config.get("revision"))
    except UserError as error:
        raise UserError(
            "The adapter {model} was trained on '{base}', which cannot be opened.[ Say where that is with "
            "{@base_model}.] {cause}",
            model=source,
            base=named,
            cause=error.text,
        ) from None


def _read_config(source: str, folder: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((folder / CONFIG).read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise UserError(
            "The model '{model}' has no readable config.json ({cause}).", model=source, cause=gist(error)
        ) from None
