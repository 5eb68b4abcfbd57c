"""How a model on another server takes a conversation, as far as that can be told from here."""

from dataclasses import dataclass, replace

from ..conversation import Message, Request, Shown
from ..media.fit import budget
from ..media.fit.fitter import Room, Sees
from ..media.source import Media, View, shrink

# How the server counts is not known, so pictures are sized as for Qwen, whose count follows the pixels.
PIXELS_PER_TOKEN = 28 * 28
BYTES_PER_TOKEN = 3
TEMPLATE_TOKENS = 32  # around each message or frame
PICTURE_TOKENS, FRAME_TOKENS, LEAST_FRAME_TOKENS = 1280, 384, 64
FPS, MOST_FRAMES = 2.0, 768
FRAMES, FRAMES_IF_UNKNOWN, CONTEXT_IF_UNKNOWN = 32, 8, 8192


@dataclass(frozen=True)
class EstimatedFormat:
    """A PromptFormat. Only the server itself can tokenize a prompt, or say that it is too long."""

    context: int | None = None
    sees: Sees = "everything"
    name: str = ""
    counts_exactly = False

    @property
    def room(self) -> Room:
        return Room(self.context or CONTEXT_IF_UNKNOWN, PICTURE_TOKENS, FRAMES if self.context else FRAMES_IF_UNKNOWN)

    def as_plain_text(self, text: str) -> str:
        return text.encode(errors="replace").decode()

    def count_tokens(self, text: str) -> int:
        return len(text.encode()) // BYTES_PER_TOKEN

    def prompt_tokens(self, request: Request, media: list[Shown]) -> int:
        """On the high side."""
        texts = [self.count_tokens(message.text) for message in request.with_system()]
        texts += [self.count_tokens(str(one)) for one in (request.prefix, *request.tools) if one]
        frames = [shown.width * shown.height // PIXELS_PER_TOKEN for shown in media for _ in shown.timestamps or [0]]
        return sum(tokens + TEMPLATE_TOKENS for tokens in texts + frames)

    def view(self, media: Media, bounds: budget.Bounds) -> View:
        source, tokens = media.source, max(bounds.tokens, LEAST_FRAME_TOKENS)
        count, each = 1, min(tokens, bounds.picture_tokens)
        if is_video := source.kind == "video" and self.sees == "everything":
            most = min(bounds.frames or MOST_FRAMES, tokens // LEAST_FRAME_TOKENS)
            count = budget.wanted_frames(media, replace(bounds, frames=most), FPS, MOST_FRAMES)
            each = min(tokens // count, FRAME_TOKENS)
        pixels = min(each * PIXELS_PER_TOKEN, bounds.pixels or each * PIXELS_PER_TOKEN)
        width, height = shrink(source.width, source.height, pixels)
        if is_video:  # H.264 needs even sizes
            width, height = max(2, width - width % 2), max(2, height - height % 2)
        frames = budget.spread(media, count) if source.kind == "video" else ()
        cost = count * (width * height // PIXELS_PER_TOKEN + 1)
        return View(media, "video" if is_video else "image", width, height, cost, frames)

    def cost(self, view: View) -> int:
        return view.tokens

    def detail(self, messages: list[Message[View]]) -> str:
        return ""

    def tokens(self, messages: list[Message[View]]) -> tuple[list[int], list[bool]]:
        return [], []
