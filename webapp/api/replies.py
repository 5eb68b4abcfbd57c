"""Our replies and deltas in OpenAI's shape."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from models.conversation import Delta, Reply, Request, TokenLogprob, ToolCall
from models.errors import UserError
from models.utils.i18n import omissions_first

Json = dict[str, Any]


class ChoiceWriter:
    """One choice, whole or as a stream's chunks."""

    def __init__(self, index: int, request: Request, as_function: bool) -> None:
        """`as_function` writes a call as the older `function_call`."""
        self._head: Json = {"index": index, "logprobs": None, "finish_reason": None}
        self._request, self._logprobs_sent, self._as_function = request, 0, as_function
        self._call_ids: list[str] = []

    def whole(self, reply: Reply) -> Json:
        message: Json = {"role": "assistant", "content": reply.text, "reasoning_content": reply.reasoning or None}
        if calls := [call.to_json() for call in reply.tool_calls]:
            message["content"] = reply.text or None
            message |= {"function_call": calls[0]["function"]} if self._as_function else {"tool_calls": calls}
        logprobs = self._logprobs(reply.logprobs, reply.text)
        return self._head | {"message": message, "finish_reason": self._reason(reply), "logprobs": logprobs}

    def opening(self) -> Json:
        return self._head | {"delta": {"role": "assistant", "content": ""}}

    def chunks(self, event: Delta | Reply) -> list[Json]:
        chunks: list[Json] = []
        if isinstance(event, Reply):
            rest = event.logprobs[self._logprobs_sent :]
            logprobs = self._logprobs(rest, "") if rest else None
            chunks.append({"delta": {}, "finish_reason": self._reason(event), "logprobs": logprobs})
        elif event.tool_call:
            chunks.append({"delta": self._piece(event.tool_call)})
        elif event.is_reasoning:
            chunks.append({"delta": {"reasoning_content": event.text}})
        elif event.text:
            chunks.append({"delta": {"content": event.text}, "logprobs": self._logprobs(event.logprobs, event.text)})
        return [self._head | chunk for chunk in chunks]

    def _piece(self, piece: ToolCall) -> Json:
        """Only a call's first piece has its id and its name."""
        written: Json = {"function": {"arguments": piece.arguments}}
        if piece.id not in self._call_ids:
            self._call_ids.append(piece.id)
            written = piece.to_json()
        if self._as_function:
            return {"function_call": written["function"]} if piece.id == self._call_ids[0] else {}
        return {"tool_calls": [{"index": self._call_ids.index(piece.id), **written}]}

    def _reason(self, reply: Reply) -> str:
        if reply.finish_reason == "length":
            return "length"
        return "stop" if not reply.tool_calls else "function_call" if self._as_function else "tool_calls"

    def _logprobs(self, logprobs: Sequence[TokenLogprob], text: str) -> Json | None:
        if (count := self._request.logprobs) is None:
            return None
        self._logprobs_sent += len(logprobs)
        if text and not self._logprobs_sent:
            raise UserError("The server that runs the model does not give logprobs. Ask without them.")
        return {"content": logprob_entries(logprobs, count), "refusal": None}


def logprob_entries(logprobs: Sequence[TokenLogprob], alternatives: int) -> list[Json]:
    return [_entry(one) | {"top_logprobs": [*map(_entry, one.top[:alternatives])]} for one in logprobs]


def _entry(one: TokenLogprob) -> Json:
    utf8 = one.token.encode(errors="replace") if one.utf8 is None else one.utf8
    return {"token": one.token, "logprob": one.logprob, "bytes": list(utf8)}


def usage(replies: dict[int, Reply]) -> Json:
    """The prompt counts once, however many choices there are."""
    first, written = replies[0], sum(reply.completion_tokens for reply in replies.values())
    drafted, accepted = (sum(reply.prediction_tokens[place] for reply in replies.values()) for place in (0, 1))
    return {
        "prompt_tokens": first.prompt_tokens,
        "completion_tokens": written,
        "total_tokens": first.prompt_tokens + written,
        "prompt_tokens_details": {"cached_tokens": first.cached_tokens},
        "completion_tokens_details": {
            "accepted_prediction_tokens": accepted,
            "rejected_prediction_tokens": drafted - accepted,
        },
    }


def extras(replies: Sequence[Reply], request_notes: list[str]) -> Json:
    notes = dict.fromkeys([*request_notes, *(note for reply in replies for note in reply.notes)])
    first = replies[0]
    return {
        "notes": omissions_first(notes),
        "media": [shown.to_json() for shown in first.media],
        "boxes": [box.to_json() for box in first.boxes],
        "transcript": [*map(asdict, first.transcript)],
        "drafted_tokens": sum(reply.drafted_tokens for reply in replies),
        "accepted_tokens": sum(reply.accepted_tokens for reply in replies),
        "run": first.run,
    }
