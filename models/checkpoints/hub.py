"""Downloads from the hub. A repository's files all come from one commit, and every call has a time limit."""

import functools
import io
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import constants
from huggingface_hub.errors import (
    EntryNotFoundError,
    HFValidationError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from tqdm import tqdm

from ..conversation import Progress, Stage
from ..errors import UserError, gist
from ..notes import Text
from ..utils.units import MIB, format_size
from . import disk, gguf, manifest
from .calls import Calls
from .files import ADAPTER_CONFIG, CONFIG, QUANTIZATION_FILES
from .manifest import Needs

Report = Callable[[Progress], None]
ANSWER_SECONDS = 15  # for a question to the hub
STALL_SECONDS = 60  # for a download to move on, unless HF_HUB_DOWNLOAD_TIMEOUT is longer
SPARE_BYTES = 64 * MIB
SEE_MANUAL = Text("To use a mirror (HF_ENDPOINT) or to work offline, see docs/offline.md.")


class NotFetchedError(UserError):
    """A model is not on this machine, and the hub did not give it."""


def progress_bar(stage: Stage, report: Callable[[Progress], None], unit: str = "it") -> type:
    """A tqdm that reports instead of drawing, for the libraries that take one. Bars in other units are ignored."""

    class Bar(tqdm):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            kwargs.pop("name", None)
            super().__init__(*args, **{**kwargs, "file": io.StringIO(), "disable": False, "mininterval": 0.25})

        def display(self, *args: Any, **kwargs: Any) -> None:
            if self.unit == unit and self.total:
                report(Progress(stage, int(self.n), int(self.total)))

    return Bar


def download_configs(repository: str, revision: str | None) -> Path:
    """The cache's folder for the commit that the revision is at now, with the model's config, the adapter's, or both.

    A revision that is whole in the cache stays where it is, so that a model goes on loading while it is updated.
    """
    try:
        snapshot = _ask(_open_snapshot, repository, revision)
        listed = _listing(repository, snapshot)
        gguf.refuse_if_only_gguf(repository, list(listed))
        configs = _absent(snapshot, listed, [CONFIG, ADAPTER_CONFIG, *QUANTIZATION_FILES])
        _download_files(repository, snapshot, configs, lambda _: None)
        disk.remember(snapshot, revision, replace_whole=False)
    except UserError:
        raise
    except Exception as error:  # the hub's client raises many kinds, its HTTP library's among them
        raise _not_found(repository, revision, error) from None
    return snapshot


def complete(repository: str, snapshot: Path, needs: Needs, report: Report) -> Path:
    """Downloads what the snapshot lacks. If it lacks nothing, the hub is not asked."""
    disk.remove_partial_files(snapshot)
    if not (lacking := manifest.lacking(snapshot, needs)):
        return snapshot
    try:
        listed = _listing(repository, snapshot)
        _download_files(repository, snapshot, _absent(snapshot, listed, list(manifest.INDEXES)), lambda _: None)
        files = _absent(snapshot, listed, manifest.wanted(snapshot, listed, needs))
        _check_room(repository, snapshot, files)
        _download_files(repository, snapshot, files, report)
    except UserError:
        raise
    except Exception as error:
        raise NotFetchedError(
            Text(
                "{model} is not whole on this machine: it lacks {file}. Downloading it failed ({cause}). "
                "Try again to resume; a gated model needs `hf auth login`. {manual}",
                model=repository,
                file=(manifest.lacking(snapshot, needs) or lacking)[0],
                cause=gist(error),
                manual=SEE_MANUAL,
            )
        ) from None
    return snapshot


def _ask(question: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    return Calls(ANSWER_SECONDS).run([functools.partial(question, *arguments, **options)])[0]


def _open_snapshot(repository: str, revision: str | None) -> Path:
    for name in (CONFIG, ADAPTER_CONFIG):
        url = huggingface_hub.hf_hub_url(repository, name, revision=revision)
        try:
            commit = huggingface_hub.get_hf_file_metadata(url, timeout=2 * ANSWER_SECONDS).commit_hash
        except EntryNotFoundError:
            continue
        if not commit:
            raise ConnectionError("what answered is not a hub")
        return Path(huggingface_hub.hf_hub_download(repository, name, revision=commit)).parent
    gguf.refuse_if_only_gguf(repository, huggingface_hub.list_repo_files(repository, revision=revision))
    raise UserError("{model} on the hub has no config.json, so it is not a model for transformers.", model=repository)


def _listing(repository: str, snapshot: Path) -> dict[str, int]:
    """Asking for a file that is here already makes the hub's client record the commit's listing."""
    if manifest.listing(snapshot) is None:
        present = CONFIG if (snapshot / CONFIG).is_file() else ADAPTER_CONFIG
        quiet = progress_bar("download", lambda _: None)
        download = huggingface_hub.snapshot_download
        _ask(download, repository, revision=snapshot.name, allow_patterns=[present], tqdm_class=quiet)
    if (listed := manifest.listing(snapshot)) is None:
        raise ConnectionError("HF_HUB_OFFLINE is set" if constants.HF_HUB_OFFLINE else "no list of its files came")
    return listed


def _absent(snapshot: Path, listed: dict[str, int], names: list[str]) -> dict[str, int]:
    sizes = {name: listed[name] for name in names if name in listed}
    return {name: size for name, size in sizes.items() if not manifest.is_intact(snapshot / name, size)}


def _check_room(repository: str, snapshot: Path, files: dict[str, int]) -> None:
    free, needed = shutil.disk_usage(snapshot).free, sum(files.values())
    if needed + SPARE_BYTES > free:
        needed = sum(size for name, size in files.items() if not _is_unchanged(repository, snapshot, name))
    if needed and needed + min(needed, SPARE_BYTES) > free:
        raise UserError(
            "{model} needs {needed} of disk space, and the model cache has {free} free. "
            "Make room, or move the cache with HF_HOME.",
            model=repository,
            needed=format_size(needed + min(needed, SPARE_BYTES)),
            free=format_size(free),
        )


def _is_unchanged(repository: str, snapshot: Path, name: str) -> bool:
    """Whether an earlier commit had the same file, which then takes no more room."""
    if not any(snapshot.parent.glob(f"*/{name}")) or (snapshot / name).exists():
        return False
    return bool(_ask(huggingface_hub.hf_hub_download, repository, name, revision=snapshot.name, dry_run=True).is_cached)


def _download_files(repository: str, snapshot: Path, files: dict[str, int], report: Report) -> None:
    calls = Calls(max(STALL_SECONDS, constants.HF_HUB_DOWNLOAD_TIMEOUT))

    def download(name: str) -> None:
        huggingface_hub.hf_hub_download(
            repository,
            name,
            revision=snapshot.name,
            force_download=(snapshot / name).exists(),  # it is cut off
            tqdm_class=calls.bar(name),
        )
        calls.received[name] = files[name]

    def tell() -> None:
        done = sum(min(size, calls.received.get(name, 0)) for name, size in files.items())
        report(Progress("download", done, sum(files.values())))

    if files:
        calls.run([functools.partial(download, name) for name in sorted(files, key=files.__getitem__)], tell)
        tell()


def _not_found(repository: str, revision: str | None, error: Exception) -> UserError:
    model = f"{repository}@{revision}" if revision else repository
    if isinstance(error, RevisionNotFoundError):
        return UserError(
            "{model} has no branch, tag or commit '{revision}'.[ Correct {@revision}.]",
            model=repository,
            revision=revision,
        )
    if "gguf" in Path(repository).name.lower():
        return gguf.refusal(repository)
    if isinstance(error, HFValidationError):
        return UserError("The model '{model}' is neither a folder nor a hub id such as owner/name.", model=repository)
    if isinstance(error, RepositoryNotFoundError):
        return NotFetchedError(
            Text(
                "The model '{model}' is not a folder, and the hub did not give it ({cause}). "
                "Check the name and the network; a gated model needs `hf auth login`.",
                model=model,
                cause=gist(error),
            )
        )
    return NotFetchedError(
        Text(
            "The model '{model}' is not a folder, is not whole in the cache, and the hub did not give it ({cause}). "
            "Check the name and the network. {manual}",
            model=model,
            cause=gist(error),
            manual=SEE_MANUAL,
        )
    )
