"""Finds the files in folders, in the order in which a person would number them."""

import contextlib
import io
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path

import natsort

from ..media.kinds import FileKind, kind_of
from ..media.source import CLIP_MARK
from ..notes import Note

natural_order = natsort.natsort_keygen(alg=natsort.ns.IGNORECASE | natsort.ns.COMPATIBILITYNORMALIZE)  # 2 before 10
# What Synology, QNAP, Windows, macOS and Linux keep for themselves, besides names that begin with a dot.
SYSTEM_NAMES = re.compile(
    r"@(eaDir|tmp|Recycle|Recently-Snapshot|Transcode|sharebin)|#(recycle|snapshot)|\$RECYCLE\.BIN|RECYCLER"
    r"|System Volume Information|__MACOSX|lost\+found|Thumbs\.db",
    re.IGNORECASE,
)
NAMED_IN_A_NOTE = 3


def is_hidden(name: str) -> bool:
    return name.startswith(".") or bool(SYSTEM_NAMES.fullmatch(name))


def files_in(folder: Path, kinds: Collection[FileKind], passed_over: list[Path] | None = None) -> Iterator[Path]:
    """Finds the files of these kinds, also in subfolders. Others that are not hidden or text go into `passed_over`.

    A folder that cannot be read is given like a file, so that whoever opens it says so.
    """
    try:
        with os.scandir(folder) as listing:
            entries = sorted(listing, key=lambda entry: (natural_order(entry.name), entry.name))
    except OSError:
        yield folder
        return
    for entry in entries:
        if is_hidden(entry.name):
            continue
        if entry.is_dir(follow_symlinks=False):
            yield from files_in(Path(entry.path), kinds, passed_over)
        elif (kind := kind_of(Path(entry.path))) in kinds:
            yield Path(entry.path)
        elif passed_over is not None and kind != "text":
            passed_over.append(Path(entry.path))


def is_our_clip(path: Path) -> bool:
    """A clip that we wrote has its index first, and our mark at the end of that."""
    with contextlib.suppress(OSError), path.open("rb") if path.is_file() else io.BytesIO() as file:
        head = file.read(64)
        first = int.from_bytes(head[:4])
        if head[4:8] == b"ftyp" and head[first + 4 : first + 8] == b"moov":
            file.seek(max(0, first + int.from_bytes(head[first : first + 4]) - 512))
            return CLIP_MARK.encode() in file.read(512)
    return False


def say_passed_over(paths: list[Path]) -> list[Note]:
    """The note names one file of each kind first."""
    kinds = {path.suffix.lower(): path for path in reversed(paths)}
    named = list(dict.fromkeys([*reversed(kinds.values()), *paths]))[: max(NAMED_IN_A_NOTE, min(len(kinds), 10))]
    names = ", ".join(f"'{os.fsencode(path.name).decode(errors='replace')}'" for path in named)
    note = Note(
        "Files of other kinds and links to folders were passed over: {count:,}, such as {names}. "
        "To try one, name it outright.",
        "files_passed_over",
        "missed",
        count=len(paths),
        names=names,
    )
    return [note] if paths else []
