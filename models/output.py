"""Files that a command writes. None takes the place of someone else's, and none is left half written."""

import contextlib
import itertools
import os
import re
import shutil
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from .errors import UserError
from .notes import Note
from .utils import scratch

SEAL = re.compile(r"^\t \t ([ \t]{32})\r?$", re.MULTILINE)
LARGEST_READ = 2**28  # bytes of a file that is looked at, to see whether it is ours
DATA_ENDINGS = (".csv", ".json")  # Programs read these, and would take a seal for a row or drop it in saving.


@dataclass(frozen=True)
class OutputFile:
    """A text file that is replaced only while it begins with `opening` and still matches its checksum.

    The checksum is the text's seal, or for a data file a hidden file beside it. A data file that has come without
    one may or may not have been edited, so it is replaced once a copy has been kept.
    """

    path: Path
    opening: str  # a regular expression
    overwrite: bool = False

    def check(self) -> None:
        check_replaceable(self.path, lambda _: self.is_unedited() is not False, self.overwrite)

    def is_unedited(self) -> bool | None:
        """Whether the file is as this command wrote it, or None if that cannot be told."""
        text = read_text(self.path)
        if not re.match(self.opening, text):
            return False
        if self._is_data and self._checksum_file.exists():
            return _checksum(text) in read_text(self._checksum_file).split()
        if has_seal(text):
            return _matches_seal(text)
        return None if self._is_data else False

    @property
    def notes(self) -> list[Note]:
        """What the user is to be told, if the file is written now."""
        if not self._needs_copy():
            return []
        note = Note(
            "It is not known whether '{name}' was edited, so it is kept as '{copy}'.",
            "output_kept",
            name=self.path.name,
            copy=_name_for_copy(self.path).name,
        )
        return [note]

    def write(self, text: str) -> None:
        self.check()  # again, since someone may have saved a file there meanwhile
        if self._needs_copy():
            keep_copy(self.path)
        with writing(self.path), self.path.open("wb") if _is_a_stream(self.path) else replacing(self.path) as file:
            file.write(text.encode(errors="replace"))
            if self._is_data and not _is_a_stream(self.path):
                self._record_checksum(text)

    def _record_checksum(self, text: str) -> None:
        """The file that is about to be replaced stays known too, in case that fails."""
        texts = [text]
        if self.path.exists() and self.is_unedited() is not False:
            texts.append(read_text(self.path))
        with replacing(self._checksum_file) as file:
            file.write("".join(f"{_checksum(one)}\n" for one in texts).encode())

    def _needs_copy(self) -> bool:
        with writing(self.path):
            return not self.overwrite and self.path.is_file() and self.is_unedited() is None

    @property
    def _is_data(self) -> bool:
        return self.path.suffix.lower() in DATA_ENDINGS

    @property
    def _checksum_file(self) -> Path:
        target = Path(os.path.realpath(self.path))
        return target.with_name(f".{target.name}.checksum")


def check_replaceable(path: Path, is_ours: Callable[[Path], bool], overwrite: bool) -> None:
    """Refuses an output before the work begins, so that a night's work does not end in a refusal."""
    if _is_a_stream(path):
        return
    with writing(path):
        if path.exists():
            path.open("ab").close()
            if not overwrite and path.stat().st_size and not is_ours(path):
                raise UserError(
                    "'{name}' is there already, and is not as this command wrote it. Choose another name, or replace "
                    "it with {@overwrite}.",
                    name=path,
                )
        scratch.Scratch(Path(os.path.realpath(path)).parent, hidden=True).close()


def _is_a_stream(path: Path) -> bool:
    """Whether a path is a pipe or a device, such as /dev/stdout."""
    with writing(path):
        return path.is_char_device() or path.is_fifo()


def keep_copy(path: Path) -> Path:
    """Copies a file to a free name beside it, and returns the copy."""
    copy = _name_for_copy(path)
    with writing(copy), replacing(copy) as file, path.open("rb") as original:
        shutil.copymode(path, file.name)
        shutil.copyfileobj(original, file)
    return copy


def _name_for_copy(path: Path) -> Path:
    names = (f"{path.stem}.before-{number}{path.suffix}" for number in itertools.count(1))
    return next(copy for copy in map(path.with_name, names) if not os.path.lexists(copy))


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
    """Adds a last line of spaces and tabs, which spells a checksum. Not every format has comments: SubRip has none."""
    return f"{text}\t \t {_seal(text)}\n"


def has_seal(text: str) -> bool:
    return bool(SEAL.search(text))


def _matches_seal(text: str) -> bool:
    """Files from earlier releases have the seal of their words alone."""
    before, seal, after = SEAL.split(text, maxsplit=1)
    rest = before + after
    return seal in (_seal(rest), _seal(" ".join(rest.split())))


def _seal(text: str) -> str:
    return f"{int(_checksum(text), 16):032b}".translate(str.maketrans("01", " \t"))


def _checksum(text: str) -> str:
    """The checksum ignores what an editor changes unasked: line endings, a byte order mark and the last blank lines."""
    lines = text.removeprefix("\ufeff").rstrip().splitlines()
    data = "\n".join(lines).encode(errors="replace")
    return f"{zlib.crc32(data):08x}"
