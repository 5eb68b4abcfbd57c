"""The OpenAI-compatible API."""

import asyncio
import contextlib
import json
import secrets
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from fastapi import APIRouter
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from models.answer import Answer
from models.conversation import Delta, Reply, Request, TokenLogprob
from models.errors import UserError
from webapp.responses import STATUS, error_body, refusal
from webapp.schema import ChatRequest
from webapp.site import Site
from webapp.spool import Spool


def routes(site: Site) -> APIRouter:
    router, started = APIRouter(prefix="/v1"), int(time.time())

    @router.get("/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        plan = site.manager.backend and site.manager.backend.plan
        card = {"id": site.manager.model, "object": "model", "created": started, "owned_by": "shardchat"}
        return card | {"max_model_len": plan.shape.context if plan else None}

    @router.get("/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [await model("")]}

    @router.post("/chat/completions")
    async def complete() -> Response:
        return Completion(site)

    return router


class Completion(Response):
    """Reads its own request, so that the files, the work and the connection all end together."""

    def __init__(self, site: Site) -> None:
        super().__init__()
        self.site = site
        self.head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time())}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        manager = self.site.manager
        settings = manager.settings
        with contextlib.closing(
            Spool(self.site.uploads.folder, settings.max_upload, settings.max_attachments)
        ) as spool:
            try:
                body = await spool.read(HttpRequest(scope, receive).stream())
                asked, request = await asyncio.to_thread(self._parse, body, spool.files)
            except UserError as error:
                return await refusal(error)(scope, receive, send)
            except ClientDisconnect:
                return None
            answer = manager.submit(request)
            hangup = asyncio.ensure_future(receive())  # all that can still come is a disconnect
            hangup.add_done_callback(lambda _: answer.cancel())
            try:
                await (self._stream(asked, answer, scope, send) if asked.stream else self._whole(answer, scope, send))
            except UserError as error:
                await refusal(error)(scope, receive, send)
            finally:
                hangup.cancel()
                answer.cancel()

    def _parse(self, body: bytes, files: dict[str, Path]) -> tuple[ChatRequest, Request]:
        asked = ChatRequest.read(body)
        generation = self.site.generation(**asked.generation_options())
        messages = asked.conversation(files)
        return asked, Request(
            messages, generation, tuple(asked.stop), asked.alternatives, transcribed=bool(asked.transcribed)
        )

    def _object(self, kind: str, choices: list[dict[str, Any]], **more: Any) -> dict[str, Any]:
        choices = [{"index": 0, "logprobs": None, "finish_reason": None, **choice} for choice in choices]
        return {**self.head, "object": kind, "model": self.site.manager.model, "choices": choices, **more}

    async def _whole(self, answer: Answer, scope: Scope, send: Send) -> None:
        async for event in answer:
            if isinstance(event, Reply):
                message = {"role": "assistant", "content": event.text, "reasoning_content": event.reasoning or None}
                choice = {"message": message, "finish_reason": _reason(event)}
                choice |= _logprobs(answer.request, event.logprobs, required=bool(event.text))
                body = self._object("chat.completion", [choice], usage=_usage(event), **_extras(event))
                await JSONResponse(body)(scope, _nothing, send)

    async def _stream(self, asked: ChatRequest, answer: Answer, scope: Scope, send: Send) -> None:
        """The status line waits for the first token, so that a refusal before it is a real 4xx or 5xx."""
        begun = False

        async def write(data: str, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": f"data: {data}\n\n".encode(), "more_body": more})

        try:
            async for chunk in self._chunks(asked, answer):
                if not begun:
                    headers = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
                    headers.append((b"x-accel-buffering", b"no"))
                    await send({"type": "http.response.start", "status": 200, "headers": headers})
                    await write(json.dumps(self._chunk({"delta": {"role": "assistant", "content": ""}})))
                    begun = True
                await write(json.dumps(chunk))
        except UserError as error:
            if not begun:
                raise
            await write(json.dumps(error_body(STATUS.get(error.code, 400), str(error), error.code)))
        await write("[DONE]", more=False)

    def _chunk(self, *choices: dict[str, Any], **more: Any) -> dict[str, Any]:
        return self._object("chat.completion.chunk", list(choices), **more)

    async def _chunks(self, asked: ChatRequest, answer: Answer) -> AsyncIterator[dict[str, Any]]:
        sent = 0  # log probabilities
        async for event in answer:
            if isinstance(event, Delta) and event.is_reasoning:
                yield self._chunk({"delta": {"reasoning_content": event.text}})
            elif isinstance(event, Delta):
                logprobs = _logprobs(answer.request, event.logprobs, required=not sent)
                sent += len(event.logprobs)
                yield self._chunk({"delta": {"content": event.text}, **logprobs})
            elif isinstance(event, Reply):
                rest = _logprobs(answer.request, event.logprobs[sent:]) if event.logprobs[sent:] else {}
                yield self._chunk({"delta": {}, "finish_reason": _reason(event), **rest}, **_extras(event))
                if asked.stream_options and asked.stream_options.include_usage:
                    yield self._chunk(usage=_usage(event))


async def _nothing() -> dict[str, Any]:
    return {}


def _reason(reply: Reply) -> str:
    return "length" if reply.finish_reason == "length" else "stop"


def _logprobs(request: Request, logprobs: Sequence[TokenLogprob], required: bool = False) -> dict[str, Any]:
    def entry(one: TokenLogprob) -> dict[str, Any]:
        utf8 = one.token.encode(errors="replace") if one.utf8 is None else one.utf8
        return {"token": one.token, "logprob": one.logprob, "bytes": list(utf8)}

    if request.logprobs is None:
        return {}
    if required and not logprobs:
        raise UserError("The server that runs the model does not give logprobs. Ask without them.")
    content = [entry(one) | {"top_logprobs": [*map(entry, one.top[: request.logprobs])]} for one in logprobs]
    return {"logprobs": {"content": content, "refusal": None}}


def _usage(reply: Reply) -> dict[str, Any]:
    return {
        "prompt_tokens": reply.prompt_tokens,
        "completion_tokens": reply.completion_tokens,
        "total_tokens": reply.prompt_tokens + reply.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": reply.cached_tokens},
    }


def _extras(reply: Reply) -> dict[str, Any]:
    return {"notes": reply.notes, "media": [*map(asdict, reply.media)], "transcript": [*map(asdict, reply.transcript)]}
