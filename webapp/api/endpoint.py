"""What the two endpoints that answer share: reading a request with its media, and sending it whole or as a stream."""

import asyncio
import contextlib
import functools
import threading
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Awaitable, Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from models.conversation import LOW_PRIORITY_HEADER, Attachment, Delta, Progress, Request
from models.errors import UserError, unavailable
from models.notes import Terms, missed_first
from models.protocol.reader import refusing_bad_values
from models.protocol.requests import ChatRequest
from models.protocol.writer import Json
from models.results import Reply, TokenLogprob
from models.serving.answer import Answer
from models.serving.manager import Manager
from models.serving.prepare import by_opening, prepare
from models.settings import Generation
from webapp.http import bodies
from webapp.http.responses import as_chat_field, refusal
from webapp.media.sources import Sources
from webapp.media.spool import Spool
from webapp.state import AppState


class Choices:
    """The `n` answers to one request, side by side.

    The others are asked once the first has begun, so that they find its prompt in the cache.
    """

    def __init__(self, manager: Manager, submit: Callable[[Request], Answer], request: Request, count: int) -> None:
        self.manager = manager
        self.submit = submit
        self.request = request
        self.count = count
        self._answers: list[Answer] = []
        self._cancelled = False

    def cancel(self) -> None:
        self._cancelled = True
        for answer in self._answers:
            answer.cancel()

    def _request(self, index: int) -> Request:
        generation = self.request.generation
        if generation.seed is None:
            return self.request
        return replace(self.request, generation=generation.replace(seed=generation.seed + index))

    @property
    def _width(self) -> int:
        """No more choices run at once than a batch holds: the rest would only take others' places in the queue."""
        settings = self.manager.settings
        plan = self.manager.backend and self.manager.backend.plan
        return plan.shape.batch if plan and settings.backend == "local" else settings.max_batch

    async def events(self) -> AsyncGenerator[tuple[int, Delta | Reply], None]:
        """Gives each event with its choice's index. The first error ends them all."""
        arrived: asyncio.Queue[tuple[int, Delta | Reply | Exception]] = asyncio.Queue()
        readers = []
        ended = 0

        async def read(index: int, answer: Answer) -> None:
            try:
                async for event in answer:
                    if not isinstance(event, Progress):
                        arrived.put_nowait((index, event))
            except Exception as error:
                arrived.put_nowait((index, error))

        def ask_up_to(count: int) -> None:
            for index in range(len(self._answers), min(count, 1 if self._cancelled else self.count)):
                self._answers.append(self.submit(self._request(index)))
                readers.append(asyncio.create_task(read(index, self._answers[-1])))

        try:
            ask_up_to(1)
            while ended < len(self._answers):
                index, event = await arrived.get()
                if isinstance(event, Exception):
                    raise event
                ended += isinstance(event, Reply)
                ask_up_to(ended + self._width)
                yield index, event
        finally:
            self.cancel()
            for reader in readers:
                reader.cancel()


class Endpoint(Response, ABC):
    """Reads its own request, so that the files, the work and the connection all end together."""

    terms = staticmethod(as_chat_field)  # how its notes and errors name an option

    def __init__(self, state: AppState) -> None:
        super().__init__()
        self.state = state
        self.manager = state.manager  # until the request has named another

    @abstractmethod
    def read(self, body: bytes) -> ChatRequest:
        """May raise pydantic's ValidationError."""

    @abstractmethod
    async def whole(self, asked: ChatRequest, choices: Choices) -> Json: ...

    @abstractmethod
    def events(self, asked: ChatRequest, choices: Choices) -> AsyncGenerator[str, None]:
        """The stream's server-sent events, each without its closing blank line."""

    @abstractmethod
    def failure(self, error: UserError) -> list[str]:
        """The events that end a stream which has begun."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        settings = self.state.manager.settings
        spool = Spool(self.state.uploads.folder, settings.max_upload, settings.max_attachments)
        with self.state.manager.admission.admitting() as submit, contextlib.closing(spool):
            try:
                body = await spool.read(HttpRequest(scope, receive).stream())
                sources = Sources(self.state, spool, scope["visitor"])
                asked, request = await asyncio.to_thread(self._parse, body, sources)
                is_bulk = LOW_PRIORITY_HEADER in Headers(scope=scope)
                request = replace(request, sender=scope["visitor"].sender, low_priority=is_bulk)
                if request.attachments:
                    request = await _while_connected(self._with_files_ready(request, sources), receive)
            except UserError as error:
                return await refusal(error, self.terms)(scope, receive, send)
            except ClientDisconnect:
                return None
            choices = Choices(self.manager, functools.partial(submit, self.manager.admission), request, asked.n or 1)
            hangup = asyncio.ensure_future(receive())  # all that can still come is a disconnect
            hangup.add_done_callback(lambda _: choices.cancel())
            try:
                if asked.stream:
                    await self._stream(asked, choices, send)
                else:
                    await JSONResponse(await self.whole(asked, choices))(scope, _nothing, send)
            except UserError as error:
                await refusal(error, self.terms)(scope, receive, send)
            finally:
                hangup.cancel()
                choices.cancel()

    def _parse(self, body: bytes, sources: Sources) -> tuple[ChatRequest, Request]:
        bodies.check_values(body)
        with refusing_bad_values():
            asked = self.read(body)
        options = asked.generation_options()
        offer = self.state.models.find(str(asked.model or ""))
        self.manager, configured = offer.manager, self.state.models.generation(offer)
        if (asked.n or 1) > 1 and not configured.temperature:  # greedy choices would all be alike
            options.setdefault("temperature", 1.0)
        request = asked.to_request(sources.attach, configured.replace(**options), self.manager.model, has_files=True)
        if self.state.serving.lock_settings:
            request = _held_to(configured, request, options)
        return asked, request

    async def _with_files_ready(self, request: Request, sources: Sources) -> Request:
        """Opening files may wait for a decoder, so it has a thread of its own, behind which no other request waits."""
        manager = self.manager
        manager.check(request)  # so that nothing is fetched or opened for a request that would be refused
        await sources.fetch(manager.settings)
        cancelled = threading.Event()
        inspect = by_opening(manager.loader, cancelled, request.cache_owner)
        thread = ThreadPoolExecutor(1)
        try:
            return (await asyncio.wrap_future(thread.submit(prepare, request, inspect))).request
        except OSError as error:
            raise unavailable(error) from None
        finally:
            cancelled.set()
            thread.shutdown(wait=False)

    async def _stream(self, asked: ChatRequest, choices: Choices, send: Send) -> None:
        """The status line waits for the first token, so that a refusal before it is a real 4xx or 5xx."""
        begun = False
        last: list[str] = []
        try:
            async for event in self.events(asked, choices):
                if not begun:
                    headers = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
                    headers.append((b"x-accel-buffering", b"no"))
                    await send({"type": "http.response.start", "status": 200, "headers": headers})
                    begun = True
                await send({"type": "http.response.body", "body": f"{event}\n\n".encode(), "more_body": True})
        except UserError as error:
            if not begun:
                raise
            last = self.failure(error)
        await send({"type": "http.response.body", "body": "".join(f"{event}\n\n" for event in last).encode()})


def _held_to(ceiling: Generation, request: Request, options: Collection[str]) -> Request:
    """Lowers a request to what --lock-settings allows, with a note on each option that it had set higher."""
    allowed = request.generation.within(ceiling)
    notes = allowed.say_lowered(request.generation.model_dump(include=set(options)))
    for file in request.attachments:
        tops = _tops(ceiling).items()
        notes += ceiling.say_lowered(
            {name: asked for name, top in tops if (asked := getattr(file.sampling, name) or 0) > top}
        )
    messages = tuple(message.convert(functools.partial(_within, ceiling=ceiling)) for message in request.messages)
    return replace(request, generation=allowed, messages=messages, notes=(*request.notes, *dict.fromkeys(notes)))


def _tops(ceiling: Generation) -> dict[str, Any]:
    return {name: top for name in ("fps", "max_frames", "max_pixels") if (top := getattr(ceiling, name))}


def _within(file: Attachment, ceiling: Generation) -> list[Attachment]:
    """Keeps a part's own options within the settings that --lock-settings holds."""
    asked = file.sampling
    capped = {name: min(getattr(asked, name) or top, top) for name, top in _tops(ceiling).items()}
    return [replace(file, sampling=replace(asked, **capped, min_frames=None if ceiling.fps else asked.min_frames))]


async def _while_connected(work: Awaitable[Request], receive: Receive) -> Request:
    """Once a request has been read, all that can still come is a disconnect."""
    task = asyncio.ensure_future(work)
    hangup = asyncio.ensure_future(receive())
    hangup.add_done_callback(lambda _: task.cancel())
    try:
        return await task
    except asyncio.CancelledError:
        if hangup.done():
            raise ClientDisconnect from None
        raise
    finally:
        hangup.cancel()


async def _nothing() -> Json:
    return {}


def logprob_entries(logprobs: Sequence[TokenLogprob], alternatives: int) -> list[Json]:
    return [_entry(one) | {"top_logprobs": [*map(_entry, one.top[:alternatives])]} for one in logprobs]


def _entry(one: TokenLogprob) -> Json:
    utf8 = one.token.encode(errors="replace") if one.utf8 is None else one.utf8
    return {"token": one.token, "logprob": one.logprob, "bytes": list(utf8)}


def extras(replies: Sequence[Reply], terms: Terms) -> Json:
    """The fields of an answer that OpenAI's protocol does not have."""
    notes = missed_first(note for reply in replies for note in reply.notes)
    first = replies[0]
    return {
        "notes": [note.worded(terms) for note in notes],
        "note_details": [note.to_json() for note in notes],
        "media": [shown.to_json() for shown in first.media],
        "boxes": [box.to_json() for box in first.boxes],
        "transcript": [words.to_json() for words in first.transcript],
        "drafted_tokens": sum(reply.drafted_tokens for reply in replies),
        "accepted_tokens": sum(reply.accepted_tokens for reply in replies),
        "run": first.run,
    }
