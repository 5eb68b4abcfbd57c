"""Any OpenAI-compatible server."""

import asyncio
import concurrent.futures
import contextlib
import functools
import hashlib
import hmac
import json
import math
import re
import secrets
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import openai

from ..conversation import LOW_PRIORITY_HEADER, Message, Progress, Reply, Request
from ..errors import Code, UserError, gist, say_other_model, unavailable
from ..grounding.boxes import relayed
from ..grounding.conventions import ModelIdentity
from ..media.fit.fitter import fit, open_files
from ..media.loader import MediaLoader
from ..media.source import Media
from ..settings import Settings, flag
from ..structured.plain_tools import without_a_place_for_tools
from ..utils.i18n import Text
from ..utils.slots import CancelledError
from . import structured
from .base import Backend, Sink, most_requests
from .deltas import DeltaReader
from .estimate import EstimatedFormat
from .parts import as_messages, trial_clip

TOO_LONG = re.compile(r"context.(length|size|window)|max(imum)?.model.len|too long", re.IGNORECASE)
SWITCH = "chat_template_kwargs"
TAKE_THE_SWITCH = ("shardchat", "vllm", "llamacpp", "sglang")  # as each calls itself in its list of models
TAKE_A_PREFIX = ("shardchat", "vllm", "sglang")
TAKE_A_SALT = ("shardchat", "vllm", "sglang")  # a `cache_salt`, which keeps one user's cache from another
# The fields of a listed model that tell what is loaded. Only Ollama's `created` is the model's, and not the server's.
TELL_THE_MODEL = ("id", "root", "parent", "meta", "digest", "fingerprint")
CONTINUE = {"continue_final_message": True, "add_generation_prompt": False}
# vLLM samples a clip again as it decodes it: to 32 frames, or for Qwen to 2 a second, unless the plain "opencv" loader
# is named. If the loader dropped no frame, Qwen3-VL's processor then samples in its place.
VLLM_KEEPS_EVERY_FRAME = {
    "media_io_kwargs": {"video": {"video_backend": "opencv", "num_frames": -1, "fps": -1}},
    "mm_processor_kwargs": {"do_sample_frames": False},
}


class RemoteBackend(Backend):
    """Requests run in an event loop of its own, where cancelling one closes its connection at any stage."""

    name: str = Text("The other server")  # anyone may see the messages, so they leave its address out
    poll_seconds = 2.0
    takes_tools = True  # as far as is known

    def __init__(self, settings: Settings, loader: MediaLoader) -> None:
        super().__init__(settings)
        self.format = EstimatedFormat()
        self.model_card: openai.types.Model | None = None  # as the server lists it
        self.loader = loader
        self._secret, self._cache_owners = secrets.token_bytes(32), set[str]()
        self._loop = asyncio.new_event_loop()
        # A thread for every request, so that none stands behind those that wait for a decoder.
        self._loop.set_default_executor(concurrent.futures.ThreadPoolExecutor(most_requests(settings)))
        self._takes_video: bool | None = None
        self._refused_logprobs = math.inf  # the fewest alternatives for which the server has refused a request
        self._asking_about_video = asyncio.Lock()
        self._reachable, self._closed = True, False
        self._tasks: set[asyncio.Task[Any]] = set()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    @property
    def responsive(self) -> bool:
        return self._reachable

    @property
    def identity(self) -> ModelIdentity:
        """vLLM lists what it loaded as `root`, whatever name it serves that under."""
        return replace(super().identity, names=(str(getattr(self.model_card, "root", "")), self.model))

    @property
    def fingerprint(self) -> str:
        card = self.model_card.model_dump(warnings=False) if self.model_card else {}
        if self.is_shardchat and card.get("fingerprint"):
            return str(card["fingerprint"])
        told = [self.model, *map(card.get, TELL_THE_MODEL), card.get("owned_by") == "library" and card.get("created")]
        return hashlib.sha256(json.dumps(told, sort_keys=True).encode()).hexdigest()[:16]

    @property
    def is_vllm(self) -> bool:
        return getattr(self.model_card, "owned_by", None) == "vllm"

    @property
    def is_shardchat(self) -> bool:
        return getattr(self.model_card, "owned_by", None) == "shardchat"

    @property
    def takes_top_k(self) -> bool:
        """And a repetition penalty. Neither is in OpenAI's protocol."""
        return self.is_vllm or self.is_shardchat

    @property
    def _takes_a_salt(self) -> bool:
        return self.is_vllm or getattr(self.model_card, "owned_by", None) in TAKE_A_SALT

    @property
    def context(self) -> int | None:
        return self.format.context

    @property
    def max_model_len(self) -> int | None:
        """The context that the server really runs with, if it tells."""
        return getattr(self.model_card, "max_model_len", None)

    def connect(self, url: str, key: str | None, **transport: Any) -> None:
        """Only the connection has a timeout: a long video may rightly take minutes, and --time-limit bounds those."""
        timeout = openai.Timeout(None, connect=self.settings.hang_timeout)
        # Servers drop an idle connection unannounced, as uvicorn does after a 500, which would fail its next request.
        headers = {"Connection": "close"}
        unlimited = type(openai.DEFAULT_CONNECTION_LIMITS)(max_connections=None)  # the manager limits the requests
        http = openai.DefaultAsyncHttpxClient(headers=headers, limits=unlimited, **transport)
        self.client = openai.AsyncOpenAI(
            base_url=url, api_key=key or "none", timeout=timeout, max_retries=0, http_client=http
        )

    def start(self, report: Callable[[Progress], None]) -> None:
        self.connect(self.settings.backend, self.settings.backend_key)
        try:
            listed = self.wait_for(self.list_models())
        except openai.OpenAIError as error:
            raise UserError(
                "{problem} Check --backend {backend}.",
                "unavailable",
                problem=self.explain(error),
                backend=self.settings.backend,
            ) from None
        if not self.model and len(listed) != 1:
            raise UserError(
                "{name} offers {count} models. Choose with --model: {models}.",
                name=self.name,
                count=len(listed),
                models=", ".join(listed)[:500],
            )
        self._follow(listed)
        self.notes = [Text("Another server answers, so the settings for cards and precision do not apply.")]
        self.spawn(self.watch())

    def _follow(self, listed: dict[str, openai.types.Model]) -> None:
        """A server that lists one model may answer with it under any name, and may change it while it runs."""
        only = next(iter(listed.values())) if len(listed) == 1 else None
        self.model = self.settings.model or (only.id if only else self.model)
        self.model_card = listed.get(self.model) or only
        self.format = EstimatedFormat(min(filter(None, [self.settings.context, self.max_model_len]), default=None))

    async def list_models(self) -> dict[str, openai.types.Model]:
        page = await self.client.models.list(timeout=self.settings.hang_timeout)
        return {model.id: model for model in page.data or []}

    def spawn(self, work: Any) -> concurrent.futures.Future[Any]:
        async def tracked() -> Any:
            task = asyncio.current_task()
            assert task
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
            return await work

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
            self._follow(await self.list_models())
        except openai.OpenAIError:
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
        thinks = request.generation.thinking == "on" and not self.is_shardchat and not request.prefix
        reader = DeltaReader(reply, sink, request.stop if thinks else (), thinks, request.prefix)
        request = replace(request, stop=()) if thinks else request

        def ended(future: concurrent.futures.Future[None]) -> None:
            cancelled.set()
            reader.finish()
            if self.failure:
                sink(UserError(self.failure, "unavailable"))
            elif future.cancelled():
                if reader.is_sent and not reply.prompt_tokens:  # most servers give their own counts only at the end
                    reply.prompt_tokens = self.format.prompt_tokens(request, reply.media)
                sink(replace(reply, finish_reason="cancelled"))
            else:
                error = future.exception()
                sink(reply if error is None else error if isinstance(error, UserError) else self.explain(error))

        future = self.spawn(self._answer(request, reader, sink, cancelled))
        future.add_done_callback(ended)
        if self.failure:  # it came just now, and the loop may have stopped
            future.cancel()

        def cancel() -> None:
            future.cancel()

        return cancel

    async def _answer(self, request: Request, reader: DeltaReader, sink: Sink, cancelled: threading.Event) -> None:
        with contextlib.suppress(CancelledError):
            if request.prefix and not self.is_vllm and getattr(self.model_card, "owned_by", None) not in TAKE_A_PREFIX:
                raise UserError(
                    "{name} is not known to take continue_final_message, so it cannot begin an answer with a prefix.",
                    name=self.name,
                )
            request, notes = (request, []) if self.takes_tools else without_a_place_for_tools(request)
            opened = await asyncio.to_thread(open_files, self.format, request, self.loader, cancelled, sink)
            messages = await self.write_messages(request, opened, reader.reply, sink, cancelled)
            reader.reply.notes += notes
            if request.prefix_words:
                messages.append({"role": "assistant", "content": self.format.as_plain_text(request.prefix_words)})
            unsent = [flag(name) for name in ("top_k", "repetition_penalty") if request.generation.is_given(name)]
            if unsent and not self.takes_top_k:
                reader.reply.notes.append(
                    Text("OpenAI's protocol has no {flags}, so the server used its own.", flags=", ".join(unsent))
                )
            sink(Progress("prompt"))
            await self._stream(messages, request, reader)
            reader.finish()
            reader.end_calls(is_cut_off=reader.reply.finish_reason == "length")
            structured.check(request, reader.reply, self.name)
            reader.release_calls()

    async def write_messages(
        self, request: Request, opened: list[Message[Media]], reply: Reply, sink: Sink, cancelled: threading.Event
    ) -> list[dict[str, Any]]:
        """Also records in the reply what they show."""
        prompt = await asyncio.to_thread(fit, self.format, opened, request.generation, self.format.room)
        if as_video := any(view.kind == "video" for view in prompt.views):
            sink(Progress("decode"))
            as_video = await self._ask_about_video()
        reply.notes, reply.media = prompt.notes, [replace(shown, tokens=0) for shown in prompt.shown]
        return await asyncio.to_thread(
            as_messages, prompt, as_video, lambda view: self.loader.frames(view, cancelled, sink)
        )

    def read_extras(self, extras: dict[str, Any], request: Request, reply: Reply) -> None:
        """The fields of a chunk that OpenAI's protocol does not have."""
        if self.is_shardchat and extras.get("boxes"):
            reply.boxes = relayed(extras["boxes"], reply.media)

    def options(self, request: Request) -> dict[str, Any]:
        """An unknown server gets only what OpenAI's protocol has: some refuse a request for any other field."""
        params = request.generation
        top_p = params.top_p if params.temperature or params.top_p < 1 else None
        optional: dict[str, Any] = {"top_p": top_p, "seed": params.seed, "stop": list(request.stop) or None}
        optional |= {name: getattr(params, name) or None for name in ("presence_penalty", "frequency_penalty")}
        if request.logprobs is not None:
            optional |= {"logprobs": True, "top_logprobs": request.logprobs}
        if self.takes_top_k:
            optional["extra_body"] = params.model_dump(include={"top_k", "repetition_penalty"}, exclude_none=True)
        given = {name: value for name, value in optional.items() if value is not None}
        return {
            "max_tokens": params.max_new_tokens,
            "temperature": params.temperature,
            **given,
            **structured.fields(request),
        }

    async def _open_with_tools(self, messages: list[Any], request: Request, reply: Reply) -> Any:
        """Chat front ends offer tools with any question, which a server that takes none can still answer."""
        try:
            return await self._open_with_logprobs(messages, request, reply)
        except openai.APIStatusError as error:
            is_optional = request.tools and request.tool_choice == "auto"
            if not is_optional or error.status_code not in (400, 422, 500, 501) or "tool" not in str(error).lower():
                raise
            refusal = self.explain(error)
        reply.notes.append(Text("{refusal} It was asked again without the tools.", refusal=refusal))
        return await self._open_with_logprobs(messages, replace(request, tools=()), reply)

    async def _open_with_logprobs(self, messages: list[Any], request: Request, reply: Reply) -> Any:
        """Where the server refuses them, the reply has none. They were the cause if it answers without them."""
        refused = self._refused_logprobs
        if request.logprobs is not None and request.logprobs < refused:
            try:
                return await self._open_with_switch(messages, request, reply)
            except openai.APIStatusError as error:
                if error.status_code not in (400, 422, 501) and "logprob" not in str(error).lower():
                    raise
                refused = request.logprobs
        stream = await self._open_with_switch(messages, replace(request, logprobs=None), reply)
        self._refused_logprobs = min(self._refused_logprobs, refused)
        return stream

    async def _open_with_switch(self, messages: list[Any], request: Request, reply: Reply) -> Any:
        """The switch for thinking is not in OpenAI's protocol, so an unknown server gets it only if the user set it."""
        thinks = request.generation.thinking == "on"
        if thinks and request.prefix and not self.is_shardchat:
            thinks = False
            reply.notes.append(Text("The answer's beginning was given, so the model did not think first."))
        is_known = self.is_vllm or getattr(self.model_card, "owned_by", None) in TAKE_THE_SWITCH
        if is_known or thinks or request.generation.is_given("thinking"):
            try:
                return await self._open_stream(messages, request, reply, {SWITCH: {"enable_thinking": thinks}})
            except (openai.BadRequestError, openai.UnprocessableEntityError) as error:
                if SWITCH not in str(error):
                    raise
            reply.notes.append(Text("{name} has no switch for thinking, so that setting does nothing.", name=self.name))
        return await self._open_stream(messages, request, reply, {})

    async def _open_stream(self, messages: list[Any], request: Request, reply: Reply, extras: dict[str, Any]) -> Any:
        """vLLM refuses a `max_tokens` that the prompt leaves no room for. Near that limit, the server counts first."""
        options = self.options(request)
        if self.is_vllm and self._takes_video and any(shown.kind == "video" for shown in reply.media):
            extras = extras | VLLM_KEEPS_EVERY_FRAME
        if self._takes_a_salt and request.cache_owner:
            salt = hmac.new(self._secret, request.cache_owner.encode(errors="replace"), "sha256").hexdigest()
            extras = extras | {"cache_salt": salt}
        options["extra_body"] = options.get("extra_body", {}) | extras | (CONTINUE if request.prefix_words else {})
        create = functools.partial(
            self.client.chat.completions.create,
            model=self.model,
            messages=messages,
            stream=True,
            extra_headers={LOW_PRIORITY_HEADER: "1"} if request.low_priority and self.is_shardchat else None,
            stream_options={"include_usage": True} | ({"continuous_usage_stats": True} if self.is_vllm else {}),
            **options,
        )
        context, wanted = self.max_model_len, request.generation.max_new_tokens
        if not context or self.is_shardchat:  # which makes room by itself
            return await create()
        if self.format.prompt_tokens(request, reply.media) + wanted <= context:
            try:
                return await create()
            except openai.BadRequestError as error:
                if not TOO_LONG.search(str(error)):
                    raise
        room = context - await self._count_tokens(messages, options["extra_body"] | structured.fields(request))
        return await create(max_tokens=max(1, min(wanted, room)))

    async def _count_tokens(self, messages: list[Any], extra_body: dict[str, Any] | None = None) -> int:
        """The prompt's length, from the usage of a one-token answer. 0 if the server gives none."""
        answer: Any = await self.client.chat.completions.create(
            model=self.model, messages=messages, max_tokens=1, extra_body=extra_body
        )
        return (getattr(answer, "usage", None) and answer.usage.prompt_tokens) or 0

    async def _stream(self, messages: list[Any], request: Request, reader: DeltaReader) -> None:
        reply, finished, reader.is_sent = reader.reply, False, True
        if len(self._cache_owners) < 2:
            self._cache_owners.add(request.cache_owner)
        # Where users share the server's cache, its count would tell one of them what another has asked.
        tells_cached = self._takes_a_salt or len(self._cache_owners) < 2
        stream = await self._open_with_tools(messages, request, reply)
        async with stream:
            async for chunk in stream:
                for choice in chunk.choices or []:
                    reader.add(choice)
                    if choice.finish_reason and choice.finish_reason not in ("abort", "error"):
                        reply.finish_reason, finished = "length" if choice.finish_reason == "length" else "stop", True
                self.read_extras(chunk.model_extra or {}, request, reply)
                self._credit(chunk, reply)
                if usage := chunk.usage:
                    reply.prompt_tokens, reply.completion_tokens = usage.prompt_tokens, usage.completion_tokens
                    reply.cached_tokens = tells_cached * (getattr(usage.prompt_tokens_details, "cached_tokens", 0) or 0)
                if reader.stopped:
                    reply.finish_reason, finished = "stop", True
                    break
        if not finished:
            raise UserError("{name} ended its answer without finishing it. Try again.", "unavailable", name=self.name)
        if reader.first_at and reply.completion_tokens > 1:
            reply.tokens_per_second = (reply.completion_tokens - 1) / (time.monotonic() - reader.first_at)

    def _credit(self, chunk: Any, reply: Reply) -> None:
        """Records which model answered, where the server tells that it is not the one that was named."""
        if self.is_shardchat:
            reply.fingerprint = chunk.system_fingerprint or reply.fingerprint
        if self.model_card and self.model != chunk.model == self.model_card.id != reply.run.get("model"):
            reply.run["model"] = chunk.model
            reply.notes.append(say_other_model(self.model, chunk.model))

    async def _ask_about_video(self) -> bool:
        """A server may refuse `video_url`, or skip it and answer blind. So a tiny clip must lengthen a prompt."""

        async def length(*parts: Any) -> int:
            return await self._count_tokens([{"role": "user", "content": [*parts, {"type": "text", "text": "Hi"}]}])

        async with self._asking_about_video:
            if self._takes_video is None:
                plain = await length()  # an error here is not about video, and goes to the user
                try:
                    self._takes_video = await length(trial_clip()) > plain
                except openai.APIStatusError as error:
                    if error.status_code in (429, 502, 503, 504):
                        raise
                    self._takes_video = False
        return self._takes_video

    def explain(self, error: BaseException) -> UserError:
        if isinstance(error, openai.APITimeoutError):
            seconds = self.settings.hang_timeout
            return UserError(
                "{name} did not answer within {seconds:g} seconds.", "unavailable", name=self.name, seconds=seconds
            )
        if isinstance(error, OSError):  # the client wraps those of the network, so this one is our own machine's
            return unavailable(error)
        if not isinstance(error, openai.APIError) or isinstance(error, openai.APIConnectionError):
            return UserError(
                "{name} cannot be reached ({cause}).",
                "unavailable",
                name=self.name,
                cause=gist(error.__cause__ or error),
            )
        status, body = getattr(error, "status_code", 500), error.body
        if status in (401, 403):
            return UserError(
                "{name} refused our key. Give the right one with --backend-key.", "unavailable", name=self.name
            )
        said = gist(Exception(body.get("message") or body.get("detail") or body if isinstance(body, dict) else error))
        if status == 429:
            return UserError("{name} is busy ({cause}). Try again shortly.", "busy", name=self.name, cause=said)
        if status >= 500 or status == 404:
            return UserError("{name} had an error ({cause}).", "unavailable", name=self.name, cause=said)
        code: Code = "context_length_exceeded" if TOO_LONG.search(said) else "invalid_request"
        return UserError("{name} refused the request ({cause}).", code, name=self.name, cause=said)

    def give_up(self, reason: str) -> None:
        """Ends every request with this error."""
        self.failure = self.failure or reason
        self._loop.call_soon_threadsafe(lambda: [task.cancel() for task in self._tasks])

    def close(self) -> None:
        async def wind_up() -> None:
            await asyncio.gather(*self._tasks, return_exceptions=True)
            if hasattr(self, "client"):
                await self.client.close()
            self._loop.stop()

        if not self._closed:
            self._closed = True
            self.give_up(Text("The model was unloaded."))
            asyncio.run_coroutine_threadsafe(wind_up(), self._loop)
