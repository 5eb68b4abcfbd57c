"""One question for each of many files."""

import contextlib
import os
import weakref
from collections.abc import Callable, Generator, Iterable
from pathlib import Path
from typing import Any

from PIL import Image

from ._files import File, Files, pop_selection
from ._options import BatchOptions, StrPath, given, pop_form
from ._results import Reply, as_reply
from .models.conversation import Request, question
from .models.errors import UserError
from .models.serving.manager import Manager
from .models.tasks.batch.inputs import Item
from .models.tasks.batch.question import each_file
from .models.tasks.batch.runner import Batch


class Row(Reply):
    """One file's row: `file`, and either the fields of a Reply or `error`. Printing it prints the text or the error."""

    file: str  #: The full path. For a Pillow image, "image 1" and so on.

    @property
    def error(self) -> str | None:
        """Why the file has no answer, or None."""
        return self.get("error")

    def __str__(self) -> str:
        return self.error or self.text


def rows_of(
    manager: Callable[[], Manager],
    inputs: File | Iterable[File],
    prompt: str,
    output: StrPath | None,
    overwrite: bool,
    captions: bool,
    options: BatchOptions,
) -> Generator[Row, None, None]:
    """Mistakes are raised here and now, and the work begins with the loop."""
    if not isinstance(prompt, str):
        raise UserError(f"The files come first, then the prompt, which is text, not {type(prompt).__name__}.")
    if not isinstance(output, str | os.PathLike | None):
        raise UserError(f"`output` is a path, not {type(output).__name__}.")
    files = tuple(inputs) if isinstance(inputs, Iterable) and not isinstance(inputs, str) else (inputs,)
    if (output is not None or captions) and any(isinstance(file, Image.Image) for file in files):
        raise UserError("A Pillow image has no path for `output` or `captions` to go by. Save it as a file first.")
    settings, saved = manager().settings, Files()
    form = pop_form(values := given(options, BatchOptions.__annotations__))
    each = each_file(*pop_selection(values))
    template = Request((question(prompt, [each]),), settings.generation.replace(**values), **form)
    manager().check(template)
    paths = [attachment.path for attachment in saved.attach(files)]
    images = {os.path.realpath(path) for path, file in zip(paths, files, strict=True) if isinstance(file, Image.Image)}
    target = None if output is None else Path(os.path.expanduser(output))
    batch = Batch(paths, template, settings, target, captions, overwrite)

    def in_order(_: Files) -> Generator[Row, None, None]:
        """The argument keeps the Pillow images' files in place."""
        ready: dict[Item, Row] = {}
        with batch, contextlib.closing(batch.run(manager())) as rows:
            batch.notes += batch.begin(manager())
            for wanted in batch.items:
                while wanted not in ready:
                    manager()  # which raises once the model is closed
                    item, row, notes = next(rows)
                    name = os.path.basename(item.file) if item.file in images else item.file
                    ready[item] = _as_row(row | {"file": name}, batch.notes + notes)
                yield ready.pop(wanted)
            next(rows, None)  # lets it put the output in order

    weakref.finalize(ordered := in_order(saved), batch.close)  # a loop may never begin
    return ordered


def _as_row(row: dict[str, Any], notes: list[str]) -> Row:
    if row.get("error"):
        return Row(row)
    more = [str(note) for note in notes if note not in row.get("notes", [])]
    return Row(as_reply({"media": []} | row), notes=row.get("notes", []) + more)
