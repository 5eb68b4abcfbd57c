"""A conversation, and one answer as it is written."""

import contextlib
from collections.abc import Callable, Generator
from dataclasses import replace
from typing import Self, Unpack

from ._files import File, Files, page_range, time_bound
from ._options import AskOptions, GenerationOptions, given, pop_form
from ._results import Reply, as_reply
from .models import conversation
from .models.conversation import Attachment, Crop, Delta, Message, Request
from .models.errors import UserError
from .models.media.footage.recordings import Recording
from .models.media.footage.sequence import Arranged, arrange, with_pages, with_times
from .models.media.footage.time_range import Bound
from .models.serving.manager import Manager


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

    def __init__(self, manager: Callable[[], Manager], options: GenerationOptions) -> None:
        self._manager, self._files = manager, Files()
        self._generation = manager().settings.generation.replace(**given(options, GenerationOptions.__annotations__))
        self._messages: list[Message[Attachment]] = []
        self._recordings: dict[int, Recording] = {}

    def ask(self, prompt: str, *files: File, **options: Unpack[AskOptions]) -> Reply:
        """As `Model.ask`, after all that has been said."""
        stream = self.stream(prompt, *files, **options)
        with contextlib.closing(stream):
            list(stream)
        assert stream.reply
        return stream.reply

    def stream(self, prompt: str, *files: File, **options: Unpack[AskOptions]) -> Stream:
        """As `Model.stream`. If it is left early, the text so far stays in the conversation."""
        if not isinstance(prompt, str):
            raise UserError(f"The prompt comes first, and is text, not {type(prompt).__name__}.")
        values = given(options, AskOptions.__annotations__)
        attachments = self._files.attach(files, pages := page_range(values.pop("pages", None)))
        times = time_bound(values.pop("start", None)), time_bound(values.pop("end", None)), str(values.pop("clock", ""))
        if "crop" in values:
            crop = Crop.parse(values.pop("crop"))
            attachments = [replace(file, crop=crop) for file in attachments]
            if not attachments:
                raise UserError("`crop` is for the files of this question, and it has none. Attach the file again.")
        messages = (*self._messages, conversation.question(prompt, attachments))
        form = pop_form(values)
        return Stream(self._answer(Request(messages, self._generation.replace(**values), **form), times, pages))

    def _answer(self, request: Request, times: tuple[Bound, Bound, str], pages: str) -> Generator[str, None, Reply]:
        manager, text = self._manager(), ""
        manager.check(request)
        if pages and not request.messages[-1].attachments:
            request = with_pages(manager.loader, request, pages)
        arranged = arrange(manager.loader, request, *times, self._recordings)
        answer = manager.submit(arranged.request)
        try:
            for event in answer:
                if isinstance(event, Delta) and not event.is_reasoning:
                    text += event.text
                    yield event.text
        except GeneratorExit:
            self._remember(arranged, text)
            raise
        finally:
            answer.cancel()
        assert isinstance(event, conversation.Reply)
        self._remember(arranged, text)
        event.notes += arranged.notes
        return as_reply(with_times(event.to_json(manager.notes), self._recordings | arranged.recordings))

    def _remember(self, arranged: Arranged, text: str) -> None:
        """What a question chose of an earlier turn's files held for that question alone."""
        earlier = sum(len(message.attachments) for message in self._messages)
        self._recordings |= {index: one for index, one in arranged.recordings.items() if index >= earlier}
        self._messages += [arranged.request.messages[-1], Message("assistant", (text,))]
