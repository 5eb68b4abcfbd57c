"""Files that a command writes. None takes the place of someone else's, and none is left half written."""

import contextlib
import os
import re
import shutil
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from .errors import UserError
from .utils import scratch

SEAL = re.compile(r"^\t \t ([ \t]{32})\r?$", re.MULTILINE)
LARGEST_READ = 2**28  # bytes of a file that is looked at, to see whether it is ours


@dataclass(frozen=True)
class OutputFile:
    path: Path
    is_ours: Callable[[Path], bool]  # whether this command wrote the file that is there
    overwrite: bool = False

    def check(self) -> None:
        """Before the work, so that a night's work does not end in a refusal."""
        with writing(self.path):
            if self.path.exists() and not self._is_a_stream:
                self.path.open("ab").close()
                if not self.overwrite and self.path.stat().st_size and not self.is_ours(self.path):
                    raise UserError(
                        "'{name}' is there already, and is not as this command wrote it. "
                        "Choose another name, or replace it with --overwrite.",
                        name=self.path,
                    )
            if not self._is_a_stream:
                scratch.Scratch(Path(os.path.realpath(self.path)).parent, hidden=True).close()

    def write(self, text: str) -> None:
        self.check()  # again, since someone may have saved a file there meanwhile
        with writing(self.path), self.path.open("wb") if self._is_a_stream else replacing(self.path) as file:
            file.write(text.encode(errors="replace"))

    @property
    def _is_a_stream(self) -> bool:
        """Such as /dev/stdout."""
        return self.path.is_char_device() or self.path.is_fifo()


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Gives a new file, which takes the place and the permissions of `path` once it is whole and on the disk."""
    target = Path(os.path.realpath(path))
    scratch.sweep(target.parent)
    with scratch.Scratch(target.parent, hidden=True) as folder:
        with (folder / "unfinished").open("wb") as file:
            with contextlib.suppress(OSError):
                shutil.copymode(target, file.name)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(file.name, target)


@contextlib.contextmanager
def writing(name: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = error.strerror or str(error).rstrip(".")
        raise UserError("'{name}' cannot be written: {cause}.", name=name, cause=cause) from None


def read_text(path: Path) -> str:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return file.read(LARGEST_READ)


def sealed(text: str) -> str:
    """With a last line of spaces and tabs, which spells a checksum. Not every format has comments: SubRip has none."""
    return f"{text}\t \t {_checksum(text)}\n"


def has_seal(text: str) -> bool:
    return bool(SEAL.search(text))


def is_unchanged(text: str, heading: str | None = None) -> bool:
    """Whether nobody has edited a sealed text. A text without a seal is judged by its `heading`."""
    if found := SEAL.search(text):
        return found[1] == _checksum(text[: found.start()] + text[found.end() :])
    return heading is not None and text.startswith(heading)


def _checksum(text: str) -> str:
    number = zlib.crc32(" ".join(text.encode(errors="replace").decode().split()).encode())
    return f"{number:032b}".translate(str.maketrans("01", " \t"))
