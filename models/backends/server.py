"""The connection to another server, and what has been learnt of it and of its model."""

import asyncio
import contextlib
import hashlib
import hmac
import json
import math
import re
import secrets
from typing import Any

import openai

from ..errors import Code, UserError, gist, unavailable
from ..placement.footprint import KEEPS_EVERY_FRAME
from . import dialects
from .dialects import Dialect
from .parts import trial_clip

# The fields of a listed model that tell what is loaded. Only Ollama's `created` is the model's, and not the server's.
TELL_THE_MODEL = ("id", "root", "parent", "meta", "digest", "fingerprint")
OLLAMA_CONTEXT = 4096  # its least default
TOO_LONG = re.compile(r"context.(length|size|window)|max(imum)?.model.len|too long", re.IGNORECASE)


def is_shardchat(listed: dict[str, openai.types.Model]) -> bool:
    """Another ShardChat lists its default model first."""
    return any(getattr(card, "owned_by", "") == "shardchat" for card in listed.values())


class Server:
    def __init__(self, url: str, key: str | None, seconds: float, **transport: Any) -> None:
        """Only the connection has a timeout: a long video may rightly take minutes, and --time-limit bounds those."""
        # Servers drop an idle connection unannounced, as uvicorn does after a 500, which would fail its next request.
        headers = {"Connection": "close"}
        unlimited = type(openai.DEFAULT_CONNECTION_LIMITS)(max_connections=None)  # the manager limits the requests
        http = openai.DefaultAsyncHttpxClient(headers=headers, limits=unlimited, **transport)
        timeout = openai.Timeout(None, connect=seconds)
        self.client = openai.AsyncOpenAI(
            base_url=url, api_key=key or "none", timeout=timeout, max_retries=0, http_client=http
        )
        self._root, self._seconds = url.removesuffix("/v1"), seconds
        self.model, self.dialect = "", dialects.UNKNOWN
        self.card: openai.types.Model | None = None  # as the server lists its model
        self.context: int | None = None  # that it really runs with
        self.is_blind = False  # Ollama takes pictures for a text model, which then answers without them
        self.forces_calls = True  # whether it holds its model to a `tool_choice`
        self.video_fields: dict[str, Any] = {}  # that keep it from sampling a clip again
        # The fewest alternatives for which it has refused logprobs, by whether the request had tools.
        self.refused_logprobs = {False: math.inf, True: math.inf}
        # Whether a model has ever sent a lone closing tag, for each that has answered with thinking off.
        self.leaves_block_open: dict[str, bool] = {}
        self._takes_video: bool | None = None
        self._asking_about_video = asyncio.Lock()
        self._secret, self._cache_owners = secrets.token_bytes(32), set[str]()

    @property
    def is_shardchat(self) -> bool:
        return self.dialect is dialects.SHARDCHAT

    @property
    def fingerprint(self) -> str:
        card = self.card.model_dump(warnings=False) if self.card else {}
        if self.is_shardchat and card.get("fingerprint"):
            return str(card["fingerprint"])
        told = [self.model, *map(card.get, TELL_THE_MODEL), self.dialect is dialects.OLLAMA and card.get("created")]
        return hashlib.sha256(json.dumps(told, sort_keys=True).encode()).hexdigest()[:16]

    async def list_models(self) -> dict[str, openai.types.Model]:
        page = await self.client.models.list(timeout=self._seconds)
        return {model.id: model for model in page.data or []}

    async def follow(self, listed: dict[str, openai.types.Model], named: str | None, is_new: bool) -> None:
        """A server that lists one model may answer with it under any name, and may change it while it runs."""
        only = next(iter(listed.values())) if len(listed) == 1 or (is_shardchat(listed) and not named) else None
        model = named or (only.id if only else self.model)
        by_ending = next((one for one in listed.values() if one.id.endswith(f"/{model}")), None)
        card = listed.get(model) or listed.get(f"{model}:latest") or by_ending or only
        is_new = is_new or getattr(card, "id", None) != getattr(self.card, "id", None)
        self.model, self.card = model, card
        if dialect := dialects.BY_OWNER.get(getattr(card, "owned_by", "")):
            self.dialect = dialect
        elif is_new:
            self.dialect = await self._recognize()
        if self.dialect not in (dialects.OLLAMA, dialects.LLAMA_CPP):
            self.context, self.is_blind, self.forces_calls = getattr(card, "max_model_len", None), False, True
        elif is_new:
            await (self._study_ollama() if self.dialect is dialects.OLLAMA else self._study_llama_cpp())
        self.video_fields = KEEPS_EVERY_FRAME if self.dialect is dialects.VLLM else {}

    async def _recognize(self) -> Dialect:
        is_tagged = self.card and ":" in self.card.id  # as each of Ollama's models is
        return dialects.OLLAMA if is_tagged and "models" in await self._native("/api/ps") else dialects.UNKNOWN

    async def _study_llama_cpp(self) -> None:
        told = await self._native("/props")
        self.context = told.get("default_generation_settings", {}).get("n_ctx")
        self.forces_calls = told.get("chat_template_caps", {}).get("supports_tool_calls") is not False

    async def _study_ollama(self) -> None:
        """It chooses the context as it loads the model, which a request without a prompt makes it do."""
        shown = await self._native("/api/show", {"model": self.model})
        self.is_blind, self.forces_calls = "vision" not in shown.get("capabilities", ["vision"]), False
        await self._native("/api/generate", {"model": self.model, "stream": False})
        loaded = (await self._native("/api/ps")).get("models") or []
        told = [one.get("context_length") for one in loaded if one.get("name") in (self.model, f"{self.model}:latest")]
        told += re.findall(r"num_ctx\s+(\d+)", shown.get("parameters", ""))
        self.context = int(next(filter(None, told), OLLAMA_CONTEXT))

    async def _native(self, path: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
        """Asks the server's own API. The answer is empty if a proxy passes on only OpenAI's."""
        with contextlib.suppress(openai.OpenAIError, ValueError, TypeError):
            if body is not None:
                return dict(json.loads(await self.client.post(self._root + path, cast_to=bytes, body=body)))
            options: Any = {"timeout": self._seconds}
            return dict(json.loads(await self.client.get(self._root + path, cast_to=bytes, options=options)))
        return {}

    def salt(self, owner: str) -> str:
        return hmac.new(self._secret, owner.encode(errors="replace"), "sha256").hexdigest()

    def may_tell_cached(self, owner: str) -> bool:
        """Where users share the server's cache, its count would tell one of them what another has asked."""
        if len(self._cache_owners) < 2:
            self._cache_owners.add(owner)
        return self.dialect.takes_salt or len(self._cache_owners) < 2

    async def count_tokens(self, messages: list[Any], extra_body: dict[str, Any] | None = None) -> int:
        """The prompt's length, from the usage of a one-token answer. 0 if the server gives none."""
        answer: Any = await self.client.chat.completions.create(
            model=self.model, messages=messages, max_tokens=1, extra_body=extra_body
        )
        return (getattr(answer, "usage", None) and answer.usage.prompt_tokens) or 0

    async def takes_video(self) -> bool:
        """A server may refuse `video_url`, or skip it and answer blind. So a tiny clip must lengthen a prompt.

        vLLM 0.36 refuses `video_fields` unless it trusts its clients. It would drop frames, so it is sent pictures.
        """

        async def length(*parts: Any) -> int:
            question = {"role": "user", "content": [*parts, {"type": "text", "text": "Hi"}]}
            return await self.count_tokens([question], self.video_fields if parts else None)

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

    def forget_trials(self) -> None:
        """A server that has come back may have done so in another version."""
        self._takes_video, self.refused_logprobs = None, dict.fromkeys(self.refused_logprobs, math.inf)


def explain(error: BaseException, name: str, seconds: float) -> UserError:
    """Words a failure of the server for the user. Anyone may see that, so it leaves the address out."""
    if isinstance(error, openai.APITimeoutError):
        return UserError("{name} did not answer within {seconds:g} seconds.", "unavailable", name=name, seconds=seconds)
    if isinstance(error, OSError):  # the client wraps those of the network, so this one is our own machine's
        return unavailable(error)
    if not isinstance(error, openai.APIError) or isinstance(error, openai.APIConnectionError):
        return UserError(
            "{name} cannot be reached ({cause}).",
            "unavailable",
            name=name,
            cause=gist(error.__cause__ or error),
        )
    status = getattr(error, "status_code", 500)
    body = error.body
    if status in (401, 403):
        return UserError("{name} refused our key.[ Give the right one with {@backend_key}.]", "unavailable", name=name)
    said = gist(Exception(body.get("message") or body.get("detail") or body if isinstance(body, dict) else error))
    if status == 429:
        return UserError("{name} is busy ({cause}). Try again shortly.", "busy", name=name, cause=said)
    if status >= 500 or status == 404:
        return UserError("{name} had an error ({cause}).", "unavailable", name=name, cause=said)
    code: Code = "context_length_exceeded" if TOO_LONG.search(said) else "invalid_request"
    return UserError("{name} refused the request ({cause}).", code, name=name, cause=said)
