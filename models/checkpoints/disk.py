"""Finds models without the network: under --model-dir, in the hub's cache, and in ModelScope's."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock
from huggingface_hub import constants

from ..errors import UserError
from .files import ADAPTER_CONFIG, CONFIG, read_json
from .manifest import Needs, lacking

MAIN = "main"
DEPTH = 4  # of a model under a folder that is searched
GENERATING = ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel", "ForImageTextToText")


def cache_folder(repository: str) -> Path:
    return Path(constants.HF_HUB_CACHE).expanduser() / f"models--{repository.replace('/', '--')}"


def is_cache_folder(folder: Path) -> bool:
    """Whether it is laid out as a repository in the hub's cache is, wherever it lies now."""
    return os.path.isdir(folder / "snapshots") and not has_config(folder)


def has_config(folder: Path) -> bool:
    return os.path.isfile(folder / CONFIG) or os.path.isfile(folder / ADAPTER_CONFIG)


def _missing_from(folder: Path, tokenizer: bool = False) -> list[str]:
    """What the model or the adapter in a folder lacks."""
    is_adapter = os.path.isfile(folder / ADAPTER_CONFIG)
    return lacking(folder, Needs(not is_adapter, is_adapter, tokenizer and not is_adapter))


def check_whole(folder: Path) -> None:
    if missing := _missing_from(folder):
        raise UserError("{model} is not whole: {file} is missing or cut off.", model=name_of(folder), file=missing[0])


def is_whole(folder: Path, tokenizer: bool = False) -> bool:
    try:
        return has_config(folder) and not _missing_from(folder, tokenizer)
    except (OSError, UserError):
        return False


def snapshot_in(folder: Path, revision: str | None) -> Path | None:
    """The revision's snapshot in a repository's cache folder, which may not be whole.

    For the main branch, one that no ref names can stand in: a copy may have lost `refs`, and other programs move
    the ref to a new commit as soon as they have its config.
    """
    refs = {
        ref.relative_to(folder / "refs").as_posix(): ref.read_text(errors="replace").strip()
        for ref in (folder / "refs").rglob("*")
        if ref.is_file()
    }
    snapshots = sorted(filter(has_config, folder.glob("snapshots/*")), key=os.path.getmtime, reverse=True)
    wanted = revision or MAIN
    found = [one for one in snapshots if one.name == refs.get(wanted, wanted)]
    if wanted == MAIN:
        found += [one for one in snapshots if one.name not in refs.values()]
    return max(found, key=lambda one: (is_whole(one, tokenizer=True), is_whole(one)), default=None)


def remember(snapshot: Path, revision: str | None, replace_whole: bool = True) -> None:
    """Points the revision at the snapshot. A commit gets a ref too, so that it is never taken for the main branch."""
    ref = snapshot.parent.parent / "refs" / (revision or MAIN)
    if replace_whole or not ref.is_file() or not is_whole(snapshot.with_name(ref.read_text().strip() or MAIN)):
        ref.parent.mkdir(parents=True, exist_ok=True)
        ref.write_text(snapshot.name)


def remove_partial_files(snapshot: Path) -> None:
    """Removes what killed downloads left, which the hub's client cannot resume. One that is running holds a lock."""
    repository = snapshot.parent.parent
    for file in repository.glob("blobs/*.incomplete"):
        lock = repository.parent / ".locks" / repository.name / f"{file.name.partition('.')[0]}.lock"
        with contextlib.suppress(OSError), FileLock(lock, timeout=0):
            file.unlink()


def find(name: str, revision: str | None, model_dir: str | None) -> tuple[Path | None, Path | None]:
    """A whole copy of the model outside the hub's cache, or else its snapshot in that cache, whole or not."""

    def among(folders: Iterator[tuple[str, Path]]) -> Path | None:
        found = (_opened(folder, revision) for known, folder in folders if known.lower() == name.lower())
        return next((folder for folder in found if folder and is_whole(folder)), None)

    if folder := among(_in_model_dir(model_dir)):
        return folder, None
    snapshot = snapshot_in(cache_folder(name), revision)
    if not (snapshot and is_whole(snapshot, tokenizer=True)) and (folder := among(_in_modelscope())):
        return folder, None
    return None, snapshot


def models(model_dir: str | None) -> list[str]:
    """The names, as --model takes them, of the chat models and adapters that need no download."""
    cached = ((_id_of(folder), folder) for folder in Path(constants.HF_HUB_CACHE).expanduser().glob("models--*"))
    names: dict[str, str] = {}
    for folders, tokenizer in ((_in_model_dir(model_dir), False), (cached, True), (_in_modelscope(), True)):
        for name, folder in sorted(folders):
            with contextlib.suppress(OSError, UserError):
                if (opened := _opened(folder, None)) and is_whole(opened, tokenizer) and _can_chat(opened):
                    names.setdefault(name.lower(), name)
    return list(names.values())


def names_in(model_dir: str | None) -> list[str]:
    return [name for name, _ in _in_model_dir(model_dir)]


def name_of(folder: Path) -> str:
    """The model's own name, also where its folder is named for a commit."""
    if (folder := folder.resolve()).parent.name == "snapshots" and "--" in folder.parent.parent.name:
        return _id_of(folder.parent.parent).rpartition("/")[2]
    return folder.name.replace("___", ".")


def _opened(folder: Path, revision: str | None) -> Path | None:
    """A plain folder does not say which revision it holds."""
    return snapshot_in(folder, revision) if is_cache_folder(folder) else None if revision else folder


def _can_chat(folder: Path) -> bool:
    config = {} if (folder / ADAPTER_CONFIG).is_file() else read_json(folder / CONFIG)
    classes = config.get("architectures") or GENERATING
    return config.get("model_type") != "whisper" and any(str(name).endswith(GENERATING) for name in classes)


def _id_of(cache_folder: Path) -> str:
    return cache_folder.name.removeprefix("models--").replace("--", "/")


def _in_model_dir(model_dir: str | None) -> Iterator[tuple[str, Path]]:
    if model_dir:
        root = Path(model_dir).expanduser()
        for folder in _model_folders(root):
            name = str(folder) if folder == root else folder.relative_to(root).as_posix().replace("___", ".")
            yield _id_of(folder) if is_cache_folder(folder) else name, folder


def _in_modelscope() -> Iterator[tuple[str, Path]]:
    """Lists ModelScope's cache. Its releases differ in how deep OWNER/NAME lies, and write dots as `___`."""
    root = Path(os.environ.get("MODELSCOPE_CACHE") or "~/.cache/modelscope").expanduser()
    for folder in _model_folders(root):
        name = _id_of(folder) if is_cache_folder(folder) else f"{folder.parent.name}/{folder.name}"
        yield name.replace("___", "."), folder


def _model_folders(folder: Path, depth: int = DEPTH) -> Iterator[Path]:
    if has_config(folder) or is_cache_folder(folder):
        yield folder
    elif depth:
        with contextlib.suppress(OSError):  # it is absent, or another user's
            inner = [one.name for one in os.scandir(folder) if one.is_dir() and not one.name.startswith(".")]
            for name in sorted(set(inner) - {"datasets"}):
                yield from _model_folders(folder / name, depth - 1)
