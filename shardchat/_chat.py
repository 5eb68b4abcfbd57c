"""A conversation, and one answer as it is written."""

import contextlib
import sys
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from typing import Any, Self, Unpack

from ._options import File, attach, given
from ._types import AskOptions, GenerationOptions, Reply, release
from .models import results
from .models.conversation import Attachment, Delta, Event, Message, Progress, Request, question
from .models.errors import UserError, printable
from .models.media.footage.time_range import TimeRange
from .models.protocol.reader import MessageReader
from .models.protocol.writer import PartKind, write_history
from .models.selection import Selection
from .models.serving.manager import Manager
from .models.serving.prepare import by_opening, prepare, with_times
from .models.tasks.options import pop_form, pop_selection
from .models.tasks.pace import StagePaces
from .models.tasks.sources import Sources


class Stream:
    """Iterate over it for an answer's text, piece by piece. Any reasoning is left out, and is in `reply`."""

    reply: Reply | None = None  #: The whole reply, once the last piece has come.

    def __init__(self, pieces: Generator[str, None, Reply]) -> None:
        self._pieces = pieces

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        try:
            return next(self._pieces)
        except StopIteration as end:
            self.reply = self.reply or end.value
            raise

    def close(self) -> None:
        """Stop the answer. Dropping the stream does the same."""
        self._pieces.close()


class Chat:
    """A conversation, from `Model.chat`. A follow-up reuses the features and the KV cache of what came before.

    A question that fails or is interrupted leaves it as it was. Its files must stay in place while it goes on.
    """

    def __init__(
        self,
        manager: Callable[[], Manager],
        show_notes: Callable[[Iterable[str]], None],
        messages: Iterable[Mapping[str, Any]],
        options: GenerationOptions,
    ) -> None:
        self._manager = manager
        self._show_notes = show_notes
        self._sources = Sources()
        self._generation = manager().settings.generation.replace(**given(options, GenerationOptions.__annotations__))
        self._messages = MessageReader(self._sources.attach).read(list(messages))

    @property
    def messages(self) -> list[dict[str, Any]]:
        """All that has been said, in OpenAI's form. A file is a `data:` URL, or a `file:` URL if it is over 64 MiB."""
        system = Request((*self._messages, Message("user", ())), self._generation).with_system()[:-1]
        return write_history(system, self._kind_of)

    def _kind_of(self, file: Attachment) -> PartKind:
        source = self._manager().loader.open(0, file, threading.Event()).source
        return "file" if source.page_count else source.kind

    def ask(self, prompt: str, *files: File, **options: Unpack[AskOptions]) -> Reply:
        """Answer a question as `Model.ask` does, after all that has been said."""
        stream = self.stream(prompt, *files, **options)
        with contextlib.closing(stream):
            list(stream)
        assert stream.reply
        return stream.reply

    def stream(self, prompt: str, *files: File, **options: Unpack[AskOptions]) -> Stream:
        """Stream an answer as `Model.stream` does. If it is left early, the text so far stays in the conversation."""
        if not isinstance(prompt, str):
            raise UserError(f"The prompt comes first, and is text, not {type(prompt).__name__}.")
        values = given(options, AskOptions.__annotations__)
        chosen, times = pop_selection(values)
        form = pop_form(values)
        messages = (*self._messages, question(prompt, [attach(file, self._sources) for file in files]))
        return Stream(self._answer(Request(messages, self._generation.replace(**values), **form), chosen, times))

    def _answer(self, request: Request, chosen: Selection, times: TimeRange) -> Generator[str, None, Reply]:
        manager = self._manager()
        text = ""
        manager.check(request)
        prepared = prepare(request, by_opening(manager.loader), chosen, times, reports_times=True)
        answer = manager.submit(prepared.request)
        try:
            for event in _showing_the_wait(answer):
                if isinstance(event, Delta) and not event.is_reasoning:
                    text += event.text
                    yield event.text
                elif isinstance(event, Delta) and event.retracts:
                    text = ""
        except GeneratorExit:
            self._remember(prepared.request, text)
            raise
        finally:
            answer.cancel()
        assert isinstance(event, results.Reply)
        self._remember(prepared.request, text)
        self._show_notes(event.notes)
        return release(Reply, with_times(event.with_model_notes(manager.notes), prepared.recordings).to_json())

    def _remember(self, request: Request, text: str) -> None:
        """What a question chose of an earlier turn's files held for that question alone."""
        self._messages += [request.messages[-1], Message("assistant", (text,))]


@contextlib.contextmanager
def status_line() -> Iterator[Callable[[str], None]]:
    """Shows progress in a terminal or a notebook, and nothing in a log file."""
    from tqdm import tqdm

    hidden = False if "ipykernel" in sys.modules else None  # None leaves it to whether standard error is a terminal
    with tqdm(bar_format="{desc}", leave=False, disable=hidden) as line:
        shown = ""

        def show(text: str) -> None:
            nonlocal shown
            if text != shown:
                shown = text
                line.set_description_str(printable(text))

        yield show


def _showing_the_wait(answer: Iterable[Event]) -> Iterator[Event]:
    """Shows an answer's progress until its first word, and passes on the events from there."""
    events = iter(answer)
    paces = StagePaces()
    with status_line() as show:
        while isinstance(event := next(events), Progress):
            show(paces.at(event).text)
    yield event
    yield from events
