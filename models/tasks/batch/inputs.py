"""What a batch is to ask about: the files in folders, files that are named, and the entries of lists."""

import contextlib
import itertools
import mimetypes
import os
import threading
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from ...conversation import Attachment
from ...errors import UserError
from ...media.kinds import MEDIA, kind_of
from ...media.loader import MediaLoader
from ...notes import Note, Text
from ...settings import Settings
from ...utils.pages import chosen_pages
from ..inputs import files_in, say_passed_over
from ..options import pop_selection
from ..sources import Sources, encodable, full_path
from . import lists
from .forms import QUESTION_KEYS, ItemReader, canonical
from .item import Item, digest
from .lists import ListFile


class Inputs:
    """Iterate over it once. `notes` are complete after that."""

    def __init__(self, given: Iterable[object], output: Path | None, has_prompt: bool) -> None:
        self.sources = Sources()
        self.notes: list[Note] = []
        self._given = iter(given)
        self._output = output and os.path.realpath(output)
        self._has_prompt = has_prompt
        self._other_kinds: list[str] = []
        self._other_media: list[Path] = []

    def __iter__(self) -> Iterator[Item]:
        reader = ItemReader(self.sources, Path.cwd(), self._has_prompt)
        first = list(itertools.islice(self._given, 2))
        for one in itertools.chain(first, self._given):
            if isinstance(one, str | os.PathLike):
                yield from self._in_path(Path(os.path.expanduser(one)), is_alone=len(first) == 1)
            elif isinstance(one, Mapping):
                yield reader.read(one)
            elif (item := reader.read({"files": [one]})).error:
                raise UserError(item.error)
            else:
                yield item
        self.notes += say_passed_over(self._other_media)
        if self._other_kinds:
            note = Note(
                "Named files that are no picture, video or PDF were passed over: {count}, such as '{name}'.",
                "files_passed_over",
                "missed",
                count=len(self._other_kinds),
                name=self._other_kinds[0],
            )
            self.notes.append(note)

    def _in_path(self, path: Path, is_alone: bool) -> Iterator[Item]:
        try:
            path.stat()
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", error)
            raise UserError("'{name}' cannot be read: {cause}.", name=path, cause=cause) from None
        ending = path.suffix.lower()
        if path.is_dir():
            yield from (_of_file(file, file.relative_to(path)) for file in files_in(path, MEDIA, self._other_media))
        elif os.path.realpath(path) == self._output or path.name.startswith("._") or path.name == ".DS_Store":
            self._other_kinds.append(path.name)
        elif ending == ".jsonl" or (ending in lists.ENDINGS and (is_alone or _is_a_list(path))):
            yield from self._listed(ListFile(path))
        elif ending in lists.ENDINGS or _is_text(path):
            self._other_kinds.append(path.name)
        else:
            yield _of_file(path, Path(path.name))

    def _listed(self, listed: ListFile) -> Iterator[Item]:
        reader = ItemReader(self.sources, listed.path.absolute().parent, self._has_prompt)
        path = full_path(listed.path)
        origin = digest(path)[:8]
        for number, entry in listed.entries():
            item = Item(error=entry.text) if isinstance(entry, UserError) else reader.read(entry)
            if not (item.files or item.prompt or item.messages or item.error):
                item.error = Text(
                    "Line {number} of '{name}' has neither a `file` nor a `prompt`.", number=number, name=listed.name
                )
            if item.error and not item.names:
                item.names = (f"{path}:{number}",)
            item.origin = origin
            yield item
        self.notes += listed.notes


def each_page(items: Iterable[Item], pages: str, settings: Settings) -> Iterator[Item]:
    """Makes an item of each page. One that is no document stays as it is, and so does one that cannot be read."""
    with contextlib.closing(MediaLoader(settings)) as loader:
        for item in items:
            if len(item.files) > 1:
                item.error = Text("{@each_page} takes one file for each item.")
            ranges = _page_ranges(item, pages, loader) if item.files and not item.error else []
            if not ranges:
                yield item
            for page in itertools.chain.from_iterable(ranges):
                options = item.options | {"pages": page}
                yield replace(
                    item, options=options, labels=item.labels | {"page": page}, content=digest(item.key, page)
                )


def _page_ranges(item: Item, pages: str, loader: MediaLoader) -> list[range]:
    try:
        own = pop_selection(dict(item.options))[0].pages or item.files[0].selection.pages
        count = loader.read("page_count", item.files[0], threading.Event())
    except UserError:  # its request then says why
        return []
    return chosen_pages(own or pages, count)


def _of_file(path: Path, title: Path) -> Item:
    full = full_path(path)
    return Item((full,), (Attachment(Path(full), encodable(path.name)),), title=str(title))


def _is_text(path: Path) -> bool:
    """`photos/*` also takes in captions. A file with an unknown ending is worth opening."""
    return kind_of(path) not in MEDIA and (mimetypes.guess_type(f"file{path.suffix}")[0] or "").startswith("text/")


def _is_a_list(path: Path) -> bool:
    """`photos/*` also takes in a picture's metadata, and the output of another batch."""
    with contextlib.suppress(UserError), contextlib.closing(ListFile(path).entries()) as entries:
        first = [entry for _, entry in itertools.islice(entries, 2)]
        names = {canonical(key) for entry in first[:1] if isinstance(entry, Mapping) for key in entry}
        is_one_object = len(first) == 1 and path.suffix.lower() == ".json" and names.isdisjoint({"file", "files"})
        return not (QUESTION_KEYS.isdisjoint(names) or "finish_reason" in names or is_one_object)
    return False
