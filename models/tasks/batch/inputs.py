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
from .columns import QUESTION_KEYS, keys_called
from .forms import ItemReader, Survey
from .item import Item, digest
from .keys import canonical
from .lists import ListFile
from .media_root import MediaRoot
from .results import BatchOptions


class Inputs:
    """Iterate over it once. `notes` are complete after that."""

    def __init__(self, given: Iterable[object], output: Path | None, prompt: str, options: BatchOptions) -> None:
        self.sources = Sources()
        self.notes: list[Note] = []
        self._given = iter(given)
        self._output = output and os.path.realpath(output)
        self._prompt = prompt
        self._options = options
        self._root = MediaRoot(options.media_root) if options.media_root else None
        self._named = [column for columns in options.named_columns.values() for column in columns]
        self.survey = Survey()
        self.empty_lists: list[str] = []
        self._other_kinds: list[str] = []
        self._other_media: list[Path] = []

    def __iter__(self) -> Iterator[Item]:
        reader = self._reader(Path.cwd())
        first = list(itertools.islice(self._given, 2))
        if not first:
            raise UserError("The list is empty, so there is nothing to ask.")
        for one in itertools.chain(first, self._given):
            if isinstance(one, str | os.PathLike):
                yield from self._in_path(Path(os.path.expanduser(one)), is_alone=len(first) == 1)
            elif isinstance(one, Mapping):
                yield reader.read(one)
            elif (item := reader.read({"files": [one]})).error:
                raise UserError(item.error)
            else:
                yield item
        self._check_named_columns()
        self.notes += say_passed_over(self._other_media)
        self.notes += [Note("The list '{name}' is empty.", "empty_list", name=name) for name in self.empty_lists]
        if self._other_kinds:
            note = Note(
                "Named files that are no picture, video or PDF were passed over: {count}, such as '{name}'.",
                "files_passed_over",
                "missed",
                count=len(self._other_kinds),
                name=self._other_kinds[0],
            )
            self.notes.append(note)

    def _reader(self, base: Path) -> ItemReader:
        return ItemReader(self.sources, base, self._prompt, self._options, self._root, self.survey)

    def _check_named_columns(self) -> None:
        columns = self.survey.columns
        grouped = self._options.group_by
        named = [*self._named, *([grouped] if grouped and grouped.partition(".")[0] not in columns else [])]
        for name in named if columns or not self.empty_lists else ():
            if missing := [one for one in name.split(",") if name not in columns and not keys_called(one, columns)]:
                raise UserError(
                    "No item has a column '{name}'. There are these: {columns}.",
                    name=missing[0],
                    columns=", ".join(columns)[:1000] or Text("none"),
                )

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
        elif ending in (".jsonl", ".parquet") or (ending in lists.ENDINGS and (is_alone or self._is_a_list(path))):
            yield from self._listed(ListFile(path, self._named))
        elif ending in lists.ENDINGS or _is_text(path):
            self._other_kinds.append(path.name)
        else:
            yield _of_file(path, Path(path.name))

    def _listed(self, listed: ListFile) -> Iterator[Item]:
        reader = self._reader(listed.path.absolute().parent)
        path = full_path(listed.path)
        origin = digest(path)[:8]
        number = 0
        for number, entry in listed.entries():
            item = Item(error=entry.text) if isinstance(entry, UserError) else reader.read(entry)
            if not (item.files or item.prompt or item.messages or item.error):
                item.error = Text(
                    "Line {number} of '{name}' has neither a `file` nor a `prompt`. If other columns hold them, name "
                    "those, as with {@column:prompt=COLUMN}.",
                    number=number,
                    name=listed.name,
                )
            if item.error and not item.names:
                item.names = (f"{path}:{number}",)
            item.origin = origin
            yield item
        self.notes += listed.notes
        if not number:
            self.empty_lists.append(listed.name)

    def _is_a_list(self, path: Path) -> bool:
        """`photos/*` also takes in a picture's metadata, and the output of another batch."""
        known = {*QUESTION_KEYS, *map(canonical, self._named)}
        with contextlib.suppress(UserError), contextlib.closing(ListFile(path, self._named).entries()) as entries:
            first = [entry for _, entry in itertools.islice(entries, 2)]
            names = {canonical(key) for entry in first[:1] if isinstance(entry, Mapping) for key in entry}
            is_one_object = len(first) == 1 and path.suffix.lower() == ".json" and names.isdisjoint({"file", "files"})
            return not (known.isdisjoint(names) or "finish_reason" in names or is_one_object)
        return False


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
