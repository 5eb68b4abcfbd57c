"""Fits a conversation to a context, for every backend: what the model is shown of each file, and which turns go."""

import bisect
import functools
import itertools
import math
import threading
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, Protocol

from ...conversation import Attachment, Message, Request, Scorer
from ...errors import UserError
from ...notes import Note, Text
from ...results import Shown
from ...settings import Generation
from ..loader import MediaLoader, Report
from ..source import Media, View
from . import budget, documents, moments, sampling
from .notes import describe_turn

Sees = Literal["nothing", "one picture", "everything", "all at once"]  # the last: in one pass through one tower
HOPELESS = 4  # text of so many contexts is not tokenized to its end
SLICE = 16_384  # characters
SHARE_STEPS = 64


class PromptFormat(Protocol):
    """How a model takes a conversation. A family knows that exactly; for another server it is estimated."""

    @property
    def name(self) -> str: ...

    @property
    def sees(self) -> Sees: ...

    @property
    def drops_to_fit(self) -> bool:
        """Whether old turns give way here. Otherwise all is sent, and another server may refuse it."""

    @property
    def frame_group(self) -> int:
        """How many neighbouring frames the model merges into one."""

    @property
    def tells_times(self) -> bool:
        """Whether the model is told the time of each frame, also where they are unevenly spaced."""

    def as_plain_text(self, text: str) -> str:
        """The text, with nothing left in it that the model would take for a control token."""

    def count_tokens(self, text: str) -> int: ...

    def view(self, media: Media, bounds: budget.Bounds) -> View:
        """The most of an attachment that stays within the bounds, or else the least that the model can take."""

    def cost(self, view: View) -> int:
        """A view's tokens, with those of the text around it."""

    def detail(self, messages: list[Message[View]]) -> str:
        """Gives the part of the conversation's text that a view's features depend on."""

    def tokens(self, messages: list[Message[View]]) -> tuple[list[int], list[bool]]:
        """The prompt's ids, and which of them features take the place of. Empty if another server tokenizes."""


@dataclass(frozen=True)
class Room:
    context: int
    picture_tokens: int
    frames: int | None = None  # the defaults, where the request names none
    pixels: int | None = None
    on_cpu: bool = False


@dataclass
class Prompt:
    messages: list[Message[View]]
    ids: list[int]
    is_feature: list[bool]
    notes: list[Note]
    too_sparse: tuple[Media, ...] = ()  # the files whose frames have long gaps, or that lack pages

    @functools.cached_property
    def views(self) -> list[View]:
        return [view for message in self.messages for view in message.attachments]

    @property
    def shown(self) -> list[Shown]:
        return [view.shown for view in self.views]


def open_files(
    model: PromptFormat,
    request: Request,
    loader: MediaLoader,
    cancelled: threading.Event,
    report: Report = lambda _: None,
) -> list[Message[Media]]:
    if (needed := [file for file in request.attachments if not file.is_optional]) and model.sees == "nothing":
        raise UserError("'{name}' cannot be used: {model} reads text only.", name=needed[-1].name, model=model.name)
    numbers = itertools.count()

    def opened(file: Attachment) -> list[Any]:
        number, caption = next(numbers), [file.caption] if file.caption and model.sees != "one picture" else []
        if file.selection.omitted or model.sees == "nothing":
            return []
        try:
            return [*caption, loader.open(number, file, cancelled, report, request.cache_owner)]
        except UserError:
            if file.is_optional:
                return []
            raise

    return [message.convert(opened) for message in request.with_system()]


def fit(
    model: PromptFormat,
    messages: list[Message[Media]],
    generation: Generation,
    room: Room,
    scorer: Scorer | None = None,
) -> Prompt:
    """When all does not fit, the least gives way: old talk, then the attachments' detail, and last old attachments.

    Scores cost a pass over a file. So the scorer is asked only for those that even frames or first pages serve badly.
    """
    fitter = Fitter(model, [_plain(model, message) for message in messages], generation, room)
    prompt = fitter.best()
    unscored = {one.index: one.attachment for one in prompt.too_sparse if one.attachment.scores is None}
    if scorer and unscored:
        fitter.use_scores(scorer(unscored))
        prompt = fitter.best()
    return prompt


class Cut(NamedTuple):
    """What gives way. Exchanges go from the oldest on."""

    talk: int = 0  # exchanges without attachments that are dropped
    media: int = 0  # exchanges with attachments that are dropped
    tokens: int | None = None  # for all the attachments that stay, in place of their usual shares


class Fitter:
    def __init__(self, model: PromptFormat, messages: list[Message[Media]], generation: Generation, room: Room) -> None:
        self.model, self.generation, self.room = model, generation, room
        self.exchanges = _exchanges(messages)
        earlier = [number for number, exchange in enumerate(self.exchanges[:-1]) if exchange[0].role != "system"]
        self.with_media = [n for n in earlier if any(message.attachments for message in self.exchanges[n])]
        self.talk = sorted(set(earlier) - set(self.with_media))
        self._counts: dict[str, int] = {}
        self._prompts: dict[Cut, Prompt] = {}

    def use_scores(self, scored: list[Media]) -> None:
        by_index = {one.index: one for one in scored}
        for exchange in self.exchanges:
            exchange[:] = [message.convert(lambda one: [by_index.get(one.index, one)]) for message in exchange]
        self._prompts.clear()

    def best(self) -> Prompt:
        prompt = self._least_cut() if self.model.drops_to_fit else self.lay_out(Cut())
        if len(prompt.ids) >= self.room.context:
            raise too_long(len(prompt.ids), self.room)
        return prompt

    def _least_cut(self) -> Prompt:
        all_talk, all_media = len(self.talk), len(self.with_media)
        if (text := self._text_tokens(Cut(all_talk, all_media))) > HOPELESS * self.room.context:
            raise too_long(text, self.room, is_estimate=True)
        if self._fits(Cut()):
            return self.lay_out(Cut())
        media = self._first_fitting(Cut(all_talk, count, tokens=0) for count in range(all_media + 1)).media
        cut = Cut(all_talk, media)
        if self._fits(cut) or not self.lay_out(cut).views:
            return self.lay_out(self._first_fitting(cut._replace(talk=count) for count in range(all_talk + 1)))
        # The attachments must be sampled again in any case, so they give up to half of their room to the talk.
        half = (self._largest_share(cut).tokens or 0) // 2
        cut = self._first_fitting(Cut(count, media, half) for count in range(all_talk + 1))
        return self.lay_out(self._largest_share(cut))

    def _largest_share(self, cut: Cut) -> Cut:
        shares = range(0, self.room.context, max(1, self.room.context // SHARE_STEPS))
        return self._first_fitting(cut._replace(tokens=tokens) for tokens in reversed(shares))

    def _first_fitting(self, cuts: Iterable[Cut]) -> Cut:
        """Gives the first that fits of cuts that take ever more away, or the last if none does."""
        ordered = list(cuts)
        return ordered[bisect.bisect_left(ordered, True, hi=len(ordered) - 1, key=self._fits)]

    def _fits(self, cut: Cut) -> bool:
        longest = self.room.context - min(self.generation.max_new_tokens, self.room.context // 16)
        return self._text_tokens(cut) <= HOPELESS * longest and len(self.lay_out(cut).ids) <= longest

    def _split(self, cut: Cut) -> tuple[list[Message[Media]], list[Message[Media]]]:
        """The messages that stay, and those that go."""
        dropped = {*self.talk[: cut.talk], *self.with_media[: cut.media]}
        numbered = [(n in dropped, message) for n, exchange in enumerate(self.exchanges) for message in exchange]
        return [message for goes, message in numbered if not goes], [message for goes, message in numbered if goes]

    def _text_tokens(self, cut: Cut) -> int:
        """It stops counting once the text is far too long."""
        total = 0
        for message in reversed(self._split(cut)[0]):
            text = message.text + "".join(call.arguments for call in message.tool_calls)
            if (total := total + self._count(text)) > HOPELESS * self.room.context:
                break
        return total

    def _count(self, text: str) -> int:
        """A slice at a time, to bound the tokenizer's memory. The rest of a text that is far too long is estimated."""
        if text not in self._counts:
            count = read = 0
            while read < len(text) and count <= HOPELESS * self.room.context:
                count, read = count + self.model.count_tokens(text[read : read + SLICE]), read + SLICE
            self._counts[text] = count if read >= len(text) else count * len(text) // read
        return self._counts[text]

    def lay_out(self, cut: Cut) -> Prompt:
        if cut not in self._prompts:
            kept, gone = self._split(cut)
            views, notes = self._choose_views(kept, cut.tokens)
            parts = {view.media.key: self._as_parts(view) for view in views}
            fitted = [message.convert(lambda one: parts.get(one.key, ())) for message in kept]
            sparse = tuple(view.media for view in views if self._is_too_sparse(view))
            notes += _say_dropped(gone, self.room)
            self._prompts[cut] = Prompt(fitted, *self.model.tokens(fitted), notes, sparse)
        return self._prompts[cut]

    def _is_too_sparse(self, view: View) -> bool:
        lacks_pages = documents.lacks_pages(view) and self.generation.sampling != "even"
        return lacks_pages or moments.has_long_gaps(view, self.generation)

    def _as_parts(self, view: View) -> list[str | View]:
        if times := self._times(view):
            return [times, view]
        return documents.as_parts(view, None if self.model.sees == "one picture" else self.model.as_plain_text)

    def _times(self, view: View) -> str:
        return moments.as_text(view) if view.is_uneven and view.kind == "video" and not self.model.tells_times else ""

    def _view(self, media: Media, bounds: budget.Bounds) -> View:
        view = sampling.view_of(media, bounds, self.model.view)
        scores = media.attachment.scores
        if not (scores and moments.has_long_gaps(view, self.generation) and moments.is_worth_following(media, scores)):
            return view
        if (group := self.model.frame_group if view.kind == "video" else 1) > 1:
            repeated = replace(bounds, frames=len(view.frames) * group, fps=bounds.fps and bounds.fps * group)
            view = sampling.view_of(media, repeated, self.model.view)
        frames = moments.choose(media, scores, math.ceil(len(view.frames) / group))
        return replace(view, frames=frames, is_uneven=True, repeat=group)

    def _choose_views(self, messages: list[Message[Media]], share: int | None) -> tuple[list[View], list[Note]]:
        model, generation, room = self.model, self.generation, self.room
        media, notes = _seen(model, [one for message in messages for one in message.attachments])
        by_key = {one.key: one for one in media}
        detail = model.detail([message.convert(lambda _: ()) for message in messages])

        def narrow(one: Media, bounds: budget.Bounds) -> tuple[View, int]:
            """Narrows in on the view that fits together with the text that the model puts around it."""
            tokens = bounds.tokens
            while True:
                view = replace(self._view(one, bounds), detail=detail)
                if (cost := model.cost(view) + self._count(self._times(view))) <= tokens or view.tokens > bounds.tokens:
                    return view, cost
                bounds = replace(bounds, tokens=min(view.tokens - 1, view.tokens * tokens // cost))

        @functools.cache
        def within(key: tuple[int, int], tokens: int) -> tuple[View, int]:
            one = by_key[key]
            if not one.source.page_count:
                return narrow(one, _bounds(one, tokens, generation, room))
            most = 1 if model.sees == "one picture" else None if one.attachment.selection.pages else room.frames
            pages = documents.PageFitter(narrow, model.count_tokens, most)
            return pages.fit(one, _bounds(one, tokens, generation, room))

        def best_view(one: Media, tokens: int) -> tuple[View, int]:
            return within(one.key, max(tokens, 1))

        latest = messages[-1].attachments
        if share is None:
            turns = [(self._count(m.text), [one for one in m.attachments if one.key in by_key]) for m in messages]
            views, resampled = budget.share_out(turns, room.context, best_view)
        else:
            views = [view for view, _ in budget.fill(media, share, best_view)]
            resampled = any(one not in latest for one in media)
        return views, notes + describe_turn(views, latest, resampled)


def _bounds(media: Media, tokens: int, generation: Generation, room: Room) -> budget.Bounds:
    each, pixels = room.picture_tokens, room.pixels
    if media.source.page_count and room.on_cpu:  # no card's memory bounds a page there, and it must be readable
        each, pixels = max(each, tokens), documents.READABLE_PIXELS
    frames = generation.max_frames or room.frames
    return sampling.own_bounds(
        media, budget.Bounds(tokens, each, generation.max_pixels or pixels, frames, generation.fps)
    )


def too_long(tokens: int, room: Room, is_estimate: bool = False) -> UserError:
    return UserError(
        "The prompt is {count} tokens long, and the context holds {context} with the answer. Shorten it[, or raise "
        "{@context}].",
        "context_length_exceeded",
        count=Text("about {count}", count=tokens) if is_estimate else tokens,
        context=room.context,
    )


def _plain(model: PromptFormat, message: Message[Media]) -> Message[Media]:
    """Neighbouring texts are joined first: each might hold half of a control token."""
    parts: list[str | Media] = []
    for part in message.parts:
        if isinstance(part, str) and parts and isinstance(parts[-1], str):
            parts[-1] += "\n" + part
        else:
            parts.append(part)
    return replace(message, parts=tuple(model.as_plain_text(p) if isinstance(p, str) else p for p in parts) or ("",))


def _exchanges(messages: list[Message[Media]]) -> list[list[Message[Media]]]:
    """A question with its answer is kept or dropped as one, with any tool calls and their results."""
    exchanges: list[list[Message[Media]]] = []
    for message in messages:
        if (message.role != "assistant" and not message.tool_call_id) or not exchanges:
            exchanges.append([])
        exchanges[-1].append(message)
    return exchanges


def _seen(model: PromptFormat, media: list[Media]) -> tuple[list[Media], list[Note]]:
    """The attachments that the model can be shown, and the note that says so if those are not all."""
    if model.sees != "one picture" or len(media) < 2:
        return media, []
    name = media[-1].attachment.name
    return media[-1:], [
        Note(
            "This model takes one picture, so it was shown only the latest, '{name}'.",
            "pictures_dropped",
            "missed",
            name=name,
        )
    ]


def _say_dropped(gone: list[Message[Media]], room: Room) -> list[Note]:
    if not gone:
        return []
    outgrown = Note(
        "The conversation outgrew the context of {context:,} tokens: {count} earlier messages were dropped.",
        "messages_dropped",
        "missed",
        context=room.context,
        count=len(gone),
    )
    names = [one.attachment.name for message in gone for one in message.attachments]
    return [outgrown, *(Note("'{name}' was dropped with them.", "file_dropped", "missed", name=name) for name in names)]
