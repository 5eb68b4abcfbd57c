"""How a model on another server takes a conversation, as far as that can be told from here."""

from dataclasses import dataclass, replace
from typing import Any

import regex

from ..conversation import Message, Request
from ..media.fit import budget
from ..media.fit.fitter import Room, Sees
from ..media.source import Media, View, shrink
from ..notes import Note
from ..results import Reply, Shown
from .dialects import UNKNOWN, Dialect

# How the server counts is not known, so pictures are sized as for Qwen, whose count follows the pixels.
PIXELS_PER_TOKEN = 28 * 28
BYTES_PER_TOKEN = 3
TEMPLATE_TOKENS = 32  # around each message or frame
PICTURE_TOKENS, FRAME_TOKENS, LEAST_FRAME_TOKENS = 1280, 384, 64
SINGLE_TOKENS = regex.compile(r"[0-9]|[!-/:-@\[-`{-~](?! )")  # digits, and the marks in data or code, seldom join
# No token spans two of these pieces. A token of Chinese, Japanese or Korean seldom has more than three characters.
PIECES = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}]{1,3}|\p{L}+|\p{N}{1,3}")
SURELY_CUT = 0.85  # of the pieces that were sent
FPS, MOST_FRAMES = 2.0, 768
FRAMES, FRAMES_IF_UNKNOWN, CONTEXT_IF_UNKNOWN = 32, 8, 8192


@dataclass(frozen=True)
class EstimatedFormat:
    """A PromptFormat. Only the server itself can tokenize a prompt, or say that it is too long."""

    context: int | None = None
    sees: Sees = "everything"
    name: str = ""
    dialect: Dialect = UNKNOWN
    frame_group = 1
    tells_times = True  # uneven frames go as pictures, each after its time

    @property
    def drops_to_fit(self) -> bool:
        """Any other server refuses what is too long, so nothing is dropped on the strength of an estimate."""
        return self.dialect.cuts_prompts

    @property
    def room(self) -> Room:
        return Room(self.context or CONTEXT_IF_UNKNOWN, PICTURE_TOKENS, FRAMES if self.context else FRAMES_IF_UNKNOWN)

    def as_plain_text(self, text: str) -> str:
        return text.encode(errors="replace").decode()

    def count_tokens(self, text: str) -> int:
        others, singles = SINGLE_TOKENS.subn("", text)
        return singles + len(others.encode(errors="replace")) // BYTES_PER_TOKEN

    def prompt_tokens(self, request: Request, media: list[Shown]) -> int:
        """Estimates the prompt's length, on the high side."""
        texts = [self.count_tokens(message.text) for message in request.with_system()]
        texts += [self.count_tokens(str(one)) for one in (request.prefix, *request.tools) if one]
        frames = [shown.width * shown.height // PIXELS_PER_TOKEN for shown in media for _ in shown.timestamps or [0]]
        frames = [max(tokens, self.dialect.least_picture_tokens) for tokens in frames]
        return sum(tokens + TEMPLATE_TOKENS for tokens in texts + frames)

    def view(self, media: Media, bounds: budget.Bounds) -> View:
        least = max(LEAST_FRAME_TOKENS, self.dialect.least_picture_tokens)
        source, tokens = media.source, max(bounds.tokens, least)
        count, each = 1, min(tokens, bounds.picture_tokens)
        if is_video := source.kind == "video" and self.sees == "everything":
            most = min(bounds.frames or MOST_FRAMES, tokens // least)
            count = budget.wanted_frames(media, replace(bounds, frames=most), FPS, MOST_FRAMES)
            each = min(tokens // count, FRAME_TOKENS)
        pixels = min(each * PIXELS_PER_TOKEN, bounds.pixels or each * PIXELS_PER_TOKEN)
        width, height = shrink(source.width, source.height, pixels)
        if is_video:  # H.264 needs even sizes
            width, height = max(2, width - width % 2), max(2, height - height % 2)
        frames = budget.spread(media, count) if source.kind == "video" else ()
        cost = count * max(width * height // PIXELS_PER_TOKEN + 1, self.dialect.least_picture_tokens)
        return View(media, "video" if is_video else "image", width, height, cost, frames)

    def cost(self, view: View) -> int:
        return view.tokens

    def detail(self, messages: list[Message[View]]) -> str:
        return ""

    def tokens(self, messages: list[Message[View]]) -> tuple[list[int], list[bool]]:
        """Stand-ins, for their number. It stays below the context, since the server's own count decides a refusal."""
        if not self.drops_to_fit:
            return [], []
        texts = ("".join([one.text, one.reasoning, *(call.arguments for call in one.tool_calls)]) for one in messages)
        count = sum(self.count_tokens(text) + TEMPLATE_TOKENS // 4 for text in texts)
        count += sum(view.tokens + TEMPLATE_TOKENS for message in messages for view in message.attachments)
        return [0] * min(count, self.room.context - 1), []


def say_if_cut(messages: list[dict[str, Any]], reply: Reply, server: str) -> list[Note]:
    """A note, if the server has read fewer tokens than any tokenizer would make of the messages."""
    contents = [message["content"] or "" for message in messages]
    texts = (one if isinstance(one, str) else " ".join(part.get("text", "") for part in one) for one in contents)
    least = sum(PIECES.subn("", text)[1] for text in texts)
    if not 0 < reply.prompt_tokens < SURELY_CUT * least - TEMPLATE_TOKENS:
        return []
    note = Note(
        "{name} read only {count:,} tokens of a prompt that has at least {least:,}, so it has cut a part off. "
        "Give it a larger context, or shorten the prompt.",
        "prompt_cut",
        "missed",
        name=server,
        count=reply.prompt_tokens,
        least=least,
    )
    return [note]
