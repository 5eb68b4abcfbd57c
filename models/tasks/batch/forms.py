"""Makes an item of a list's entry, in our form or in that of LLaMA-Factory, ms-swift, ShareGPT, LLaVA or OpenAI."""

import contextlib
import difflib
import functools
import json
import re
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from PIL import Image

from ...conversation import Attachment, Message
from ...errors import UserError
from ...protocol.reader import PLACEHOLDER, MessageReader, has_even_frames, refusing_bad_values, with_options
from ...protocol.requests import ResponseRequest
from ...protocol.sampling import RequestSampling
from ...settings import EFFORTS, Generation, Settings
from ..options import FORM, SELECTION
from ..sources import Sources
from .item import Item, digest

MEDIA_KEYS = ("file", "files", "image", "images", "video", "videos")
TURN_KEYS = ("messages", "conversations", "conversation")
QUESTION_KEYS = frozenset({*MEDIA_KEYS, *TURN_KEYS, "prompt", "question", "query", "instruction", "body"})
OPTIONS = frozenset({*Generation.model_fields, *SELECTION, *FORM})
LOADING = frozenset(Settings.model_fields) - OPTIONS
ALIASES = {
    **dict.fromkeys(("max_tokens", "max_completion_tokens", "max_output_tokens"), "max_new_tokens"),
    "repeat_penalty": "repetition_penalty",
    "enable_thinking": "thinking",
    "system_prompt": "system",
    "from": "start",
    "to": "end",
}
CANNOT_BE_HONOURED = {"tools", "tool_choice", "functions", "audio", "audios", "logit_bias", "min_p", "num_beams"}
WITHOUT_EFFECT = {"model", "stream", "stream_options", "user", "metadata", "store", "service_tier", "prompt_cache_key"}
READ_ELSEWHERE = {"messages", "input", "extra_body", "chat_template_kwargs", *RequestSampling.model_fields}
SHORTEST_MISSPELT = 8  # letters of an option. Shorter ones are too like other words: `speed` is no `seed`
MARK = re.compile(r"\n?<(image|video)>\n?")  # of the place for a file
THOUGHT = re.compile(r"\A\s*<think>.*?</think>\s*", re.DOTALL)
PAIRS = {"query": "response", "instruction": "output"}  # a question's key, and its answer's


@dataclass(frozen=True)
class ItemReader:
    sources: Sources
    base: Path  # the folder from which paths start
    has_prompt: bool  # whether the batch has one of its own

    def read(self, entry: Mapping[Any, Any]) -> Item:
        """An entry that cannot be asked becomes an item with an error, which keeps its labels."""
        given = {str(key): value for key, value in entry.items() if not _is_missing(value)}
        item = Item(folder=str(self.base))
        named = {canonical(key): key for key in given}

        def take(name: str) -> Any:
            return given.pop(named[name], None) if name in named else None

        identifier = take("id") if "id" in named else take("custom_id")
        expected = take("expected")
        media = {name: take(name) for name in MEDIA_KEYS if name in named}
        item.options = {name: take(name) for name in named if name in OPTIONS}
        try:
            if not media and (images := [key for key in given if isinstance(given[key], Image.Image)]):
                media["images"] = [given.pop(key) for key in images]
            question = {name: take(name) for name in _question_keys(named)}
            if "body" in question:
                question["body"] = _flat_body(question["body"])
            turns = self._turns(item, question, given, named)
            with refusing_bad_values("body"):
                sampling = RequestSampling.model_validate(question.get("body", {}))
            answer = self._assemble(item, turns, media, sampling)
            expected = answer if expected is None else expected
            for key, value in given.items():
                _check_is_no_option(key, value)
            if "page" in named and "pages" not in item.options and item.file.lower().endswith(".pdf"):
                raise UserError("There is no option '{key}'. Did you mean '{meant}'?", key="page", meant="pages")
        except UserError as error:
            item.error = error.text
        except (ValueError, TypeError, AttributeError, KeyError) as error:
            item.error = UserError("The item is in no form that a batch reads ({cause}).", cause=str(error)[:200]).text
        labels = {"id": identifier, "input": given or None, "expected": expected}
        item.labels = _as_json({name: value for name, value in labels.items() if value is not None})
        if item.labels or not item.is_plain_question or self.sources.is_kept(item.files[0]):
            item.content = digest(self._described(item), _as_json(item.options), item.labels, item.error)
        return item

    def _turns(self, item: Item, found: dict[str, Any], rest: dict[str, Any], named: dict[str, str]) -> Any:
        """Gives the item's messages in OpenAI's form, or None where the item has at most a prompt."""
        if "body" in found:
            if not str(rest.pop("url", "/chat/completions")).endswith(("/chat/completions", "/responses")):
                raise UserError("Only requests for /v1/chat/completions and /v1/responses can be answered.")
            rest.pop("method", None)
            item.options |= _from_openai(found["body"])
            found = {"messages": _messages_of(found["body"])}
        if "response_format" in rest:
            item.options |= _schema_of(rest.pop("response_format"))
        if "messages" in found or "conversations" in found:
            return found.get("messages", found.get("conversations"))
        if "conversation" in found:
            return _from_pairs([(pair["human"], pair.get("assistant")) for pair in found["conversation"]])
        if question := next((name for name in PAIRS if name in found), ""):
            asked = "\n".join(filter(None, [found[question], found.get("input")]))
            return _from_pairs([*found.get("history", ()), (asked, found.get(PAIRS[question]))])
        prompt = found.get("prompt", "" if self.has_prompt else rest.get(named.get("question", ""), ""))
        if isinstance(prompt, list):
            return prompt
        if not isinstance(prompt, str):
            raise UserError("'prompt' must be text.")
        item.prompt = prompt if prompt.strip() else ""
        return None

    def _assemble(self, item: Item, turns: Any, media: dict[str, Any], sampling: RequestSampling) -> str | None:
        """Gives the item its files and its messages. Returns the text of a last turn that is the assistant's."""
        files = {name: [*map(self._attach, _listed(name, value))] for name, value in media.items()}
        self._set_files(item, [file for some in files.values() for file in some])
        if turns is None and MARK.search(item.prompt) and files.keys() - {"file"}:
            turns = [{"role": "user", "content": item.prompt}]
        if turns is None:
            return None
        messages = MessageReader(self._attach, sampling, placeholders=True).read(turns)
        answer = None
        if messages and messages[-1].role == "assistant":
            answer = THOUGHT.sub("", messages.pop().text)
        if not any(message.role == "user" for message in messages):
            raise UserError("The item has no message from the user.")
        item.messages = tuple(_with_files(messages, files))
        item.prompt = item.messages[-1].text.strip()
        self._set_files(item, [file for message in item.messages for file in message.attachments])
        if not item.files and not any(message.text.strip() for message in messages if message.role == "user"):
            raise UserError("The item has no message from the user.")
        return answer if answer and answer.strip() else None

    def _attach(self, source: object, name: str = "") -> Attachment:
        return self.sources.attach(source, name, self.base)

    def _set_files(self, item: Item, files: list[Attachment]) -> None:
        item.files = tuple(files)
        item.names = tuple(file.name if self.sources.is_kept(file) else str(file.path) for file in files)

    def _described(self, item: Item) -> object:
        def file(one: Attachment) -> object:
            paths = [frame.path for frame in one.frames] or [one.path]
            sampling = replace(one.sampling, fps=one.frame_rate) if one.frames else one.sampling
            chosen = [{name: v for name, v in vars(part).items() if v} for part in (one.selection, sampling)]
            if not has_even_frames(one):
                chosen.append({"times": [frame.time for frame in one.frames]})
            return [path.name if self.sources.is_kept(one) else str(path) for path in paths], chosen

        turns = [(one.role, [p if isinstance(p, str) else file(p) for p in one.parts]) for one in item.messages]
        return turns or [item.prompt, *map(file, item.files)]


def _question_keys(named: Mapping[str, str]) -> list[str]:
    """Gives the entry's keys that belong to the one form which it is in."""
    forms: list[tuple[str, ...]] = [("body",), *((name,) for name in TURN_KEYS), ("prompt",)]
    forms += [("query", "response", "history"), ("instruction", "input", "output", "history")]
    return [name for name in next((form for form in forms if form[0] in named), ()) if name in named]


@functools.lru_cache(1024)
def canonical(key: str) -> str:
    """`Max-Tokens` is `max_new_tokens`."""
    plain = re.sub(r"[\s-]+", "_", key.strip().lstrip("-").lower())
    return ALIASES.get(plain, plain)


def _check_is_no_option(key: str, value: Any) -> None:
    """A `context` of 4096 is our setting, and one that holds a paragraph is the dataset's own."""
    name = canonical(key)
    if name in LOADING and _is_valid_setting(name, value):
        raise UserError("'{key}' is settled when the model is loaded, so one item cannot have its own.", key=key)
    if name in CANNOT_BE_HONOURED and value not in ("", "[]", [], {}):
        raise UserError("A batch cannot honour '{key}'. Leave it out.", key=key)
    if meant := _misspelt(name):
        raise UserError("There is no option '{key}'. Did you mean '{meant}'?", key=key, meant=meant)


def _is_valid_setting(name: str, value: Any) -> bool:
    with contextlib.suppress(UserError):
        return bool(Settings.parse({name: value}))
    return isinstance(value, int) or name in ("quantize", "dtype")


@functools.lru_cache(1024)
def _misspelt(name: str) -> str:
    long = [option for option in (*OPTIONS, *ALIASES) if len(option) >= SHORTEST_MISSPELT]
    squeezed = {option.replace("_", ""): option for option in OPTIONS}
    return squeezed.get(name) or next(iter(difflib.get_close_matches(name, long, 1, cutoff=0.87)), "")


def _from_openai(body: Mapping[str, Any]) -> dict[str, Any]:
    """Gives the options in the body of a request for /v1/chat/completions or /v1/responses, as an item's keys."""
    given = {**body, **(body.get("chat_template_kwargs") or {})}
    options: dict[str, Any] = {}
    for key, value in given.items():
        if value is None or key in WITHOUT_EFFECT or key in READ_ELSEWHERE or (key, value) == ("n", 1):
            continue
        if key in ("response_format", "text"):
            options |= _schema_of(value.get("format", value))
        elif key == "reasoning_effort":
            options["thinking"] = value != "none"
            if value in EFFORTS:
                options[key] = value
        elif key == "instructions":
            options["system"] = value
        elif canonical(key) in OPTIONS:
            options[canonical(key)] = value
        elif value not in ([], {}, False):
            raise UserError("A batch cannot honour '{key}'. Leave it out.", key=key)
    return options


def _schema_of(form: Mapping[str, Any]) -> dict[str, Any]:
    """Gives the `schema` option that OpenAI's `response_format` stands for."""
    kind = form.get("type", "text")
    return {} if kind == "text" else {"schema": {"type": "object"} if kind == "json_object" else dict(form)}


def _flat_body(body: object) -> dict[str, Any]:
    """OpenAI's client sends the fields of `extra_body` beside the others."""
    if not isinstance(body, Mapping):
        raise UserError("'body' must be an object with the request's messages.")
    return {**body, **(body.get("extra_body") or {})}


def _messages_of(body: Mapping[str, Any]) -> Any:
    """A body's `instructions` are the item's system prompt, which would give way to a system message of its own."""
    if body.get("input") is None:
        return body.get("messages")
    with refusing_bad_values("body"):
        messages = ResponseRequest(input=body["input"]).chat_messages()
    if body.get("instructions") and messages[0]["role"] in ("system", "developer"):
        messages.insert(0, {"role": "system", "content": body["instructions"]})
    return messages


def _is_missing(value: object) -> bool:
    """A table has None or NaN where an entry lacks a key."""
    return value is None or (isinstance(value, float) and value != value)


def _listed(name: str, value: Any) -> list[Any]:
    """A list under `video` is its frames if they are pictures, as Qwen has it."""
    if not isinstance(value, list | tuple):
        return [] if isinstance(value, str) and not value else [value]
    are_frames = name == "video" and value and all(re.search(r"(?i)\.(jpe?g|png)$", str(one)) for one in value)
    return [value] if are_frames else list(value)


def _from_pairs(pairs: list[Any]) -> list[dict[str, Any]]:
    turns = (
        {"role": role, "content": text}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    )
    return [turn for turn in turns if turn["content"] is not None]


def _with_files(messages: list[Message[Attachment]], files: dict[str, list[Attachment]]) -> list[Message[Attachment]]:
    """Each placeholder takes the next file of its kind. Files that are left over begin the first question."""
    waiting = {kind: deque(files.get(kind, []) + files.get(f"{kind}s", [])) for kind in ("image", "video", "file")}
    if not files.keys() - {"image", "video"} or "file" in files or "files" in files:  # LLaVA marks a video <image> too
        waiting["image"] = waiting["image"] or waiting["video"] or waiting["file"]
        waiting["video"] = waiting["video"] or waiting["file"]

    def take(kind: str) -> Attachment:
        if not waiting[kind]:
            raise UserError("The messages have more of <{kind}> than the item has files for.", kind=kind)
        return waiting[kind].popleft()

    def parts(message: Message[Attachment]) -> Iterator[str | Attachment]:
        for part in message.parts:
            if not isinstance(part, str):
                yield with_options(take(part.name), part.selection, part.sampling) if part.path == PLACEHOLDER else part
                continue
            pieces = MARK.split(part) if message.role == "user" else [part]
            for place, piece in enumerate(pieces):
                if piece:
                    yield take(piece) if place % 2 else piece

    attached = [file for message in messages for file in message.attachments]
    has_marks = bool(files) or not attached or any(file.path == PLACEHOLDER for file in attached)
    placed = [replace(one, parts=tuple(parts(one)) or ("",)) if has_marks else one for one in messages]
    left = [file for queue in {id(queue): queue for queue in waiting.values()}.values() for file in queue]
    first = next(place for place, message in enumerate(placed) if message.role == "user")
    placed[first] = replace(placed[first], parts=(*left, *placed[first].parts))
    return placed


def _as_json(value: dict[str, Any]) -> dict[str, Any]:
    """What JSON cannot hold, such as a date or a picture, is given in words."""

    def convert(one: Any) -> Any:
        if isinstance(one, Image.Image):
            return f"a picture of {one.width}x{one.height}"
        return one.tolist() if hasattr(one, "tolist") else str(one)

    return dict(json.loads(json.dumps(value, default=convert))) if value else {}
