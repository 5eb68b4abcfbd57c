"""Many questions, side by side."""

import contextlib
import os
import weakref
from collections.abc import Callable, Generator, Iterable, Mapping
from pathlib import Path
from typing import Any

from ._files import File
from ._options import BatchOptions, StrPath, given
from ._results import Reply, as_reply
from .models.conversation import Request, question
from .models.errors import UserError
from .models.serving.manager import Manager
from .models.tasks.batch import results
from .models.tasks.options import pop_form, pop_selection

Input = File | Mapping[str, Any]


class Row(Reply):
    """One item's row: `file`, and either the fields of a Reply or `error`. Printing it prints the text or the error."""

    file: str  #: The full path of its first file, or "". For a Pillow image, "image 1" and so on.
    id: Any  #: This and the next three are there where the item has them.
    input: dict[str, Any]  #: The item's other keys.
    expected: Any
    correct: bool  #: Not in a row that has failed.
    page: int  #: With `each_page`.

    @property
    def error(self) -> str | None:
        """Why the item has no answer, or None."""
        return self.get("error")

    def __str__(self) -> str:
        return self.error or self.text


def rows_of(
    manager: Callable[[], Manager],
    inputs: Input | Iterable[Input],
    prompt: str,
    output: StrPath | None,
    switches: Mapping[str, bool],
    options: BatchOptions,
) -> Generator[Row, None, None]:
    """Mistakes are raised here and now, and the work begins with the loop."""
    if not isinstance(prompt, str):
        raise UserError(f"The files come first, then the prompt, which is text, not {type(prompt).__name__}.")
    if not isinstance(output, str | os.PathLike | None):
        raise UserError(f"`output` is a path, not {type(output).__name__}.")
    from .models.tasks.batch.batch import Batch  # late, since it imports numpy
    from .models.tasks.batch.question import each_file

    settings = manager().settings
    form = pop_form(values := given(options, BatchOptions.__annotations__))
    each = each_file(*pop_selection(values))
    template = Request((question(prompt, [each]),), settings.generation.replace(**values), **form)
    manager().check(template)
    target = None if output is None else Path(os.path.expanduser(output)).absolute()
    own = results.BatchOptions.parse({"output": target, **switches})
    batch = Batch(_each(inputs), template, settings, own)

    def in_order() -> Generator[Row, None, None]:
        with batch, contextlib.closing(batch.rows(manager())) as rows:
            batch.begin(manager())
            for row in rows:
                yield Row(row if row.get("error") else as_reply(row))
                manager()  # which raises once the model is closed

    ordered = in_order()
    weakref.finalize(ordered, batch.close)  # a loop may never begin
    return ordered


def _each(inputs: Any) -> Iterable[object]:
    if hasattr(inputs, "itertuples"):  # a data frame, which would give the names of its columns
        return list(inputs.to_dict("records"))
    is_many = isinstance(inputs, Iterable) or (hasattr(inputs, "__getitem__") and hasattr(inputs, "__len__"))
    return inputs if is_many and not isinstance(inputs, str | bytes | Mapping) else [inputs]
