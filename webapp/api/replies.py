"""Our replies and deltas in OpenAI's shape."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from models.conversation import Delta, Reply, Request, TokenLogprob
from models.errors import UserError

Json = dict[str, Any]


class ChoiceWriter:
    """One choice, whole or as a stream's chunks."""

    def __init__(self, index: int, request: Request) -> None:
        self._head: Json = {"index": index, "logprobs": None, "finish_reason": None}
        self._request, self._logprobs_sent, self._calls_sent = request, 0, 0

    def whole(self, reply: Reply) -> Json:
        message: Json = {"role": "assistant", "content": reply.text, "reasoning_content": reply.reasoning or None}
        if reply.tool_calls:
            message |= {"content": reply.text or None, "tool_calls": [call.to_json() for call in reply.tool_calls]}
        logprobs = self._logprobs(reply.logprobs, reply.text)
        return self._head | {"message": message, "finish_reason": _reason(reply), "logprobs": logprobs}

    def opening(self) -> Json:
        return self._head | {"delta": {"role": "assistant", "content": ""}}

    def chunks(self, event: Delta | Reply) -> list[Json]:
        chunks: list[Json] = []
        if isinstance(event, Reply):
            rest = event.logprobs[self._logprobs_sent :]
            logprobs = self._logprobs(rest, "") if rest else None
            chunks.append({"delta": {}, "finish_reason": _reason(event), "logprobs": logprobs})
        elif event.tool_call:
            chunks.append({"delta": {"tool_calls": [{"index": self._calls_sent, **event.tool_call.to_json()}]}})
            self._calls_sent += 1
        elif event.is_reasoning:
            chunks.append({"delta": {"reasoning_content": event.text}})
        elif event.text:
            chunks.append({"delta": {"content": event.text}, "logprobs": self._logprobs(event.logprobs, event.text)})
        return [self._head | chunk for chunk in chunks]

    def _logprobs(self, logprobs: Sequence[TokenLogprob], text: str) -> Json | None:
        if (count := self._request.logprobs) is None:
            return None
        self._logprobs_sent += len(logprobs)
        if text and not self._logprobs_sent:
            raise UserError("The server that runs the model does not give logprobs. Ask without them.")
        content = [_entry(one) | {"top_logprobs": [*map(_entry, one.top[:count])]} for one in logprobs]
        return {"content": content, "refusal": None}


def _entry(one: TokenLogprob) -> Json:
    utf8 = one.token.encode(errors="replace") if one.utf8 is None else one.utf8
    return {"token": one.token, "logprob": one.logprob, "bytes": list(utf8)}


def _reason(reply: Reply) -> str:
    return "length" if reply.finish_reason == "length" else "tool_calls" if reply.tool_calls else "stop"


def usage(replies: dict[int, Reply]) -> Json:
    """The prompt counts once, however many choices there are."""
    first, written = replies[0], sum(reply.completion_tokens for reply in replies.values())
    return {
        "prompt_tokens": first.prompt_tokens,
        "completion_tokens": written,
        "total_tokens": first.prompt_tokens + written,
        "prompt_tokens_details": {"cached_tokens": first.cached_tokens},
    }


def extras(replies: Sequence[Reply], request_notes: list[str]) -> Json:
    notes = dict.fromkeys([*request_notes, *(note for reply in replies for note in reply.notes)])
    first = replies[0]
    return {
        "notes": list(notes),
        "media": [shown.to_json() for shown in first.media],
        "boxes": [box.to_json() for box in first.boxes],
        "transcript": [*map(asdict, first.transcript)],
        "run": first.run,
    }
