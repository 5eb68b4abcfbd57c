"""Any OpenAI-compatible server."""

import asyncio
import concurrent.futures
import contextlib
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import openai

from ..conversation import Message, Progress, Request, Sender
from ..engine.output.repetition import LOOPED
from ..errors import UserError, say_other_model
from ..grounding.boxes import relayed
from ..grounding.conventions import ModelIdentity
from ..media.fit.fitter import Sees, fit, open_files
from ..media.fit.words import Words
from ..media.loader import MediaLoader
from ..media.source import Media, View
from ..notes import Note, Text, from_json
from ..protocol.writer import write_messages
from ..results import Reply
from ..settings import SET_AT_LOADING, Settings
from ..structured.plain_tools import as_arguments, without_a_place_for_tools
from ..thinking import QWEN_ADVICE, Mode, Thinking
from ..utils.lru import Lru
from ..utils.slots import CancelledError
from ..utils.units import MIB
from .base import Backend, Sink, most_requests
from .deltas import NEVER_THINKS, THINKS, DeltaReader, UnopenedBlock, named_as
from .estimate import EstimatedFormat, say_if_cut
from .exchange import Exchange, check_answer_form
from .parts import as_any_server_takes, as_parts
from .server import Server, explain, is_shardchat

PARTS_KEPT = 16 * MIB  # of frames as they are sent. That is a few videos
DOUBT_SECONDS = 1.0  # for which an unknown model's first answer is held, in case it is reasoning


class RemoteBackend(Backend):
    """Requests run in an event loop of its own, where cancelling one closes its connection at any stage."""

    name: str = Text("The other server")  # anyone may see the messages, so they leave its address out
    poll_seconds = 2.0
    takes_tools = True  # as far as is known
    server: Server  # once it is started

    def __init__(self, settings: Settings, loader: MediaLoader) -> None:
        super().__init__(settings)
        self.format, self.loader = EstimatedFormat(), loader
        self._loop = asyncio.new_event_loop()
        # A thread for every request, so that none stands behind those that wait for a decoder.
        self._loop.set_default_executor(concurrent.futures.ThreadPoolExecutor(most_requests(settings)))
        self._reachable, self._closed = True, False
        self._parts: Lru[tuple[list[dict[str, Any]], Sender]] = Lru(PARTS_KEPT)
        self._tasks: set[asyncio.Task[Any]] = set()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    @property
    def responsive(self) -> bool:
        return self._reachable

    @property
    def identity(self) -> ModelIdentity:
        """vLLM lists what it loaded as `root`, whatever name it serves that under."""
        return replace(super().identity, names=(str(getattr(self.server.card, "root", "")), self.model))

    @property
    def fingerprint(self) -> str:
        return self.server.fingerprint

    @property
    def thinking(self) -> Thinking:
        if self.server.is_shardchat:  # which sees to that itself
            return Thinking()
        named = (Thinking.by_name(name).mode for name in self.identity.names)
        mode: Mode = next((mode for mode in named if mode != "never"), "never")
        advice = {name: v for name, v in QWEN_ADVICE.items() if name != "top_k" or self.server.dialect.takes_top_k}
        return Thinking(mode, advice)

    @property
    def context(self) -> int | None:
        return self.format.context

    @property
    def fitted_context(self) -> int:
        return self.format.room.context

    def start(self, report: Callable[[Progress], None]) -> None:
        self.server = Server(self.settings.backend, self.settings.backend_key, self.settings.hang_timeout)
        try:
            listed = self.wait_for(self.server.list_models())
        except openai.OpenAIError as error:
            raise UserError(
                "{problem}[ Check {@backend:{backend}}.]",
                "unavailable",
                problem=self.explain(error),
                backend=self.settings.backend,
            ) from None
        if not self.model and len(listed) != 1 and not is_shardchat(listed):
            raise UserError(
                "{name} offers {count} models.[ Choose with {@model}: {models}.]",
                name=self.name,
                count=len(listed),
                models=", ".join(listed)[:500],
            )
        self.wait_for(self._follow(listed, is_new=True))
        self.notes = [
            Note(
                "Another server answers, so the settings for cards and precision do not apply.",
                "remote_backend",
                "routine",
            )
        ]
        if self.settings.draft_model:
            self.notes.append(Note("{@draft} names a model, which only {@backend:local} uses.", "draft_unused"))
        self.spawn(self.watch())

    async def _follow(self, listed: dict[str, openai.types.Model], is_new: bool) -> None:
        await self.server.follow(listed, self.settings.model, is_new)
        context = min(filter(None, [self.settings.context, self.server.context]), default=None)
        sees: Sees = "nothing" if self.server.is_blind else "everything"
        self.model, self.format = (
            self.server.model,
            EstimatedFormat(context, sees, self.server.model, self.server.dialect),
        )

    def spawn(self, work: Any) -> concurrent.futures.Future[Any]:
        async def tracked() -> Any:
            task = asyncio.current_task()
            assert task
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
            return await work

        if self._closed:  # the loop may have stopped
            work.close()
            (never := concurrent.futures.Future[Any]()).cancel()
            return never
        return asyncio.run_coroutine_threadsafe(tracked(), self._loop)

    def wait_for(self, work: Any) -> Any:
        future = self.spawn(work)
        while not concurrent.futures.wait([future], timeout=0.1).done and not self.failure:
            pass
        if self.failure:
            raise UserError(self.failure, "unavailable")
        return future.result()

    async def poll(self) -> bool:
        """Whether the server is up."""
        try:
            await self._follow(await self.server.list_models(), is_new=not self._reachable)
        except openai.OpenAIError:
            self.server.forget_trials()
            return False
        return True

    async def watch(self) -> None:
        up_at = time.monotonic()
        while not self.failure:
            await asyncio.sleep(self.poll_seconds)
            self._reachable = await self.poll()
            if self._reachable:
                up_at = time.monotonic()
            else:
                self.down_for(time.monotonic() - up_at)

    def down_for(self, seconds: float) -> None:
        """Someone else's server can only be waited for."""

    def submit(self, request: Request, sink: Sink) -> Callable[[], None]:
        cancelled, reply = threading.Event(), Reply()
        # Any server but ours would look for stop strings in the reasoning too, so they are looked for here.
        thinks = self._thinks_for(request)
        reader = DeltaReader(reply, sink, request.stop if thinks else (), self._block(request, thinks), request.prefix)
        request = replace(request, stop=()) if thinks else request
        words = Words()

        def ended(future: concurrent.futures.Future[None]) -> None:
            cancelled.set()
            reader.finish()
            words.account_for(reply)
            if self.failure:
                sink(UserError(self.failure, "unavailable"))
            elif future.cancelled():
                if reader.is_sent and not reply.prompt_tokens:  # most servers give their own counts only at the end
                    reply.prompt_tokens = self.format.prompt_tokens(words.added_to(request), reply.media)
                sink(reply.model_copy(update={"finish_reason": "cancelled"}))
            else:
                error = future.exception()
                sink(reply if error is None else error if isinstance(error, UserError) else self.explain(error))

        future = self.spawn(self._answer_with_words(request, words, reader, sink, cancelled))
        future.add_done_callback(ended)
        if self.failure:  # it came just now, and the loop may have stopped
            future.cancel()

        def cancel() -> None:
            future.cancel()

        return cancel

    def _thinks_for(self, request: Request) -> bool:
        """Whether reasoning is to be expected in the text. Many a model thinks whatever the request says."""
        server = self.server
        if server.is_shardchat or request.prefix:
            return False
        if request.generation.thinking == "on":
            return True
        if (seen := server.leaves_block_open.get(self.model)) is not None:
            return seen
        if self.thinking.mode == "switch":
            return not (
                server.dialect.takes_switch or server.dialect.takes_effort or request.generation.is_given("thinking")
            )
        is_closed = self.thinking.mode == "always" and request.forbids_thinking and server.dialect.takes_prefix
        return named_as(THINKS, self.identity.names) and not is_closed

    def _block(self, request: Request, thinks: bool) -> UnopenedBlock:
        has_answered = self.model in self.server.leaves_block_open
        is_known = has_answered or named_as(NEVER_THINKS, self.identity.names)
        block = UnopenedBlock(is_expected=thinks, is_held=thinks or not is_known)
        if self.server.is_shardchat or request.prefix:
            block.settle()
        return block

    async def _answer_with_words(
        self, request: Request, words: Words, reader: DeltaReader, sink: Sink, cancelled: threading.Event
    ) -> None:
        """Only the server knows its tokenizer, so it may yet find the words too many."""
        await asyncio.to_thread(words.choose, request, self.format, self.safe_context)
        while True:
            try:
                return await self._answer(words.added_to(request), reader, sink, cancelled)
            except (UserError, openai.OpenAIError) as error:
                if reader.first_at:
                    raise
                refusal = error if isinstance(error, UserError) else self.explain(error)
                await asyncio.to_thread(words.shorten, refusal)

    async def _answer(self, request: Request, reader: DeltaReader, sink: Sink, cancelled: threading.Event) -> None:
        reply, server = reader.reply, self.server
        with contextlib.suppress(CancelledError):
            if request.prefix and not server.dialect.takes_prefix:
                raise UserError(
                    "{name} is not known to take continue_final_message, so it cannot begin an answer with a prefix.",
                    name=self.name,
                )
            # The server's template cannot be tried from here, and Qwen's show only a system message that comes first.
            request = request if server.is_shardchat else request.with_one_system()
            asked, notes = request, list[Note]()
            if not server.forces_calls and (tool := request.only_callable):
                request, reader.tool = as_arguments(request, tool), tool.name
            elif not self.takes_tools:
                request, notes = without_a_place_for_tools(request)
                asked = request
            opened = await asyncio.to_thread(open_files, self.format, request, self.loader, cancelled, sink)
            if request.is_prefetch:  # its frames are made ready here, and nothing leaves this machine before Send
                if not server.is_shardchat:
                    await self.write_messages(request, opened, reply, sink, cancelled)
                return
            messages = await self.write_messages(request, opened, reply, sink, cancelled)
            reply.notes += notes
            exchange = Exchange(server, self.name, self.format, self.thinking, request, reply)
            exchange.extras = self.extras(request, messages)
            sink(Progress("prompt"))
            reader.is_sent = True
            await self._read(await exchange.open(messages), request, reader)
            reader.finish()
            if request.generation.thinking == "off" and not request.prefix:
                server.leaves_block_open[self.model] = server.leaves_block_open.get(self.model) or reader.block.is_found
            exchange.check_not_cut(reply.prompt_tokens)
            reply.notes += [] if server.is_shardchat else say_if_cut(messages, reply, self.name)
            reader.end_calls(is_cut_off=reply.finish_reason == "length")
            check_answer_form(asked, reply, self.name)

    async def write_messages(
        self, request: Request, opened: list[Message[Media]], reply: Reply, sink: Sink, cancelled: threading.Event
    ) -> list[dict[str, Any]]:
        """Also records in the reply what they show."""
        prompt = await asyncio.to_thread(fit, self.format, opened, request.generation, self.format.room, request.scorer)
        if as_video := any(view.kind == "video" for view in prompt.views):
            sink(Progress("decode"))
            as_video = await self.server.takes_video()
        reply.notes = prompt.notes
        reply.media = [shown.model_copy(update={"tokens": 0}) for shown in prompt.shown]

        def parts_of(view: View) -> list[dict[str, Any]]:
            """Follow-ups, and a batch's other questions about the file, decode and encode nothing again."""
            key = (request.cache_owner, view.key, view.is_uneven, as_video, view.media.attachment.selection)
            if (kept := self._parts.get(key)) is None:
                kept = list(as_parts(view, self.loader.frames(view, cancelled, sink), as_video)), request.sender
            if not cancelled.is_set():
                self._parts.put(key, (kept[0], request.sender), sum(len(str(part)) for part in kept[0]))
            return kept[0]

        messages = as_any_server_takes(prompt.messages, self.server.dialect.takes_reasoning)
        return await asyncio.to_thread(write_messages, messages, parts_of)

    def forget(self, scopes: frozenset[str]) -> None:
        self._parts.discard(lambda kept: kept[1].is_among(scopes))

    def extras(self, request: Request, messages: list[dict[str, Any]]) -> dict[str, Any]:
        """The request's fields that only this backend knows of."""
        if self.server.is_shardchat:  # the videos' captions and words have been seen to here
            return {"transcribed": True}
        parts = (part for message in messages if isinstance(message["content"], list) for part in message["content"])
        return self.server.video_fields if any(part["type"] == "video_url" for part in parts) else {}

    def read_extras(self, extras: dict[str, Any], request: Request, reply: Reply) -> None:
        """The fields of a chunk that OpenAI's protocol does not have."""
        if not self.server.is_shardchat:
            return
        # Its routine notes would only repeat ours, on the frames that were chosen here.
        reply.notes += [note for note in relayed_notes(extras) if note.level != "routine"]
        if extras.get("boxes"):
            reply.boxes = relayed(extras["boxes"], reply.media)

    async def _read(self, stream: Any, request: Request, reader: DeltaReader) -> None:
        reply, finished = reader.reply, False
        doubt: asyncio.TimerHandle | None = None
        tells_cached = self.server.may_tell_cached(request.cache_owner)
        async with stream:
            async for chunk in stream:
                for choice in chunk.choices or []:
                    reader.add(choice)
                    if choice.finish_reason == "content_filter":
                        reply.notes.append(
                            Note(
                                "{name} cut its answer off with a content filter.",
                                "content_filter",
                                "missed",
                                name=self.name,
                            )
                        )
                    if choice.finish_reason and choice.finish_reason not in ("abort", "error"):
                        reply.finish_reason, finished = "length" if choice.finish_reason == "length" else "stop", True
                if reader.first_at and reader.block.is_held and not reader.block.is_expected and not doubt:
                    doubt = self._loop.call_later(DOUBT_SECONDS, reader.stop_holding)
                self.read_extras(chunk.model_extra or {}, request, reply)
                self._credit(chunk, reply)
                if usage := chunk.usage:
                    reply.prompt_tokens, reply.completion_tokens = usage.prompt_tokens, usage.completion_tokens
                    reply.cached_tokens = tells_cached * (getattr(usage.prompt_tokens_details, "cached_tokens", 0) or 0)
                    if details := usage.completion_tokens_details:
                        accepted = details.accepted_prediction_tokens or 0
                        reply.prediction_tokens = accepted + (details.rejected_prediction_tokens or 0), accepted
                if reader.stopped:
                    reply.finish_reason, finished = "stop", True
                    break
                if reader.loop.found and not finished and not self.server.is_shardchat:  # which ends a loop itself
                    reply.finish_reason, finished = "length", True
                    reply.notes.append(LOOPED)
                    reply.prompt_tokens = reply.prompt_tokens or self.format.prompt_tokens(request, reply.media)
                    break
        if not finished:
            raise UserError("{name} ended its answer without finishing it. Try again.", "unavailable", name=self.name)
        if reader.first_at and reply.completion_tokens > 1:
            reply.tokens_per_second = (reply.completion_tokens - 1) / (time.monotonic() - reader.first_at)

    def _credit(self, chunk: Any, reply: Reply) -> None:
        """Records which model answered, where the server tells that it is not the one that was named."""
        if self.server.is_shardchat:
            reply.fingerprint = chunk.system_fingerprint or reply.fingerprint
        if (card := self.server.card) and self.model != chunk.model == card.id != reply.run.get("model"):
            reply.run["model"] = chunk.model
            reply.notes.append(say_other_model(self.model, chunk.model))

    def explain(self, error: BaseException) -> UserError:
        return explain(error, self.name, self.settings.hang_timeout)

    def give_up(self, reason: str) -> None:
        """Ends every request with this error."""
        self.failure = self.failure or reason
        self._loop.call_soon_threadsafe(lambda: [task.cancel() for task in self._tasks])

    def close(self) -> None:
        async def wind_up() -> None:
            await asyncio.gather(*self._tasks, return_exceptions=True)
            if hasattr(self, "server"):
                await self.server.client.close()
            self._loop.stop()

        if not self._closed:
            self._closed = True
            self.give_up(Text("The model was unloaded."))
            asyncio.run_coroutine_threadsafe(wind_up(), self._loop)


def relayed_notes(extras: dict[str, Any]) -> list[Note]:
    """Reads another ShardChat's notes, less their advice on how to load its model, which nobody here can follow."""
    return [Note.of(from_json(details, SET_AT_LOADING)) for details in extras.get("note_details", [])]
