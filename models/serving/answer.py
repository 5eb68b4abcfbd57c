"""One request's answer as it arrives, for a thread or for a coroutine to read."""

import asyncio
import contextlib
import functools
import queue
import threading
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

from ..conversation import Delta, Event, Progress, Request, Scorer, Stage, Submit
from ..errors import CutOffError, UserError
from ..grounding.boxes import add_boxes
from ..grounding.conventions import ModelIdentity
from ..notes import Note, missed_first
from ..protocol.reader import say_unread
from ..results import Reply

# In the other stages a request waits, which its time limit leaves out.
WORKING = ("change", "index", "decode", "encode", "prompt")
ON_THE_CARDS = ("encode", "prompt")
CUT_JSON = Note(
    "The JSON was cut off before its end.[ Allow a longer answer ({@max_new_tokens}).]", "json_cut_off", "missed"
)
ONLY_THOUGHT = {  # by finish reason
    "length": Note(
        "The model was still thinking when it ran out of tokens, so there is no answer.[ Allow a longer answer "
        "({@max_new_tokens}), or turn thinking off if it has that switch.]",
        "only_thought",
        "missed",
    ),
    "cancelled": Note(
        "The model was stopped while it was still thinking, so there is no answer.", "only_thought", "missed"
    ),
    "stop": Note("The model ended its thinking without giving an answer.", "only_thought", "missed"),
}

Activity = Literal["waiting", "prefill", "decode"]


def was_stopped(reply: Reply) -> bool:
    """Whether someone or something ended a reply short of any limit, though OpenAI's word for it may be "length"."""
    return reply.finish_reason == "cancelled" or any(note.code in ("cancelled", "looped") for note in reply.notes)


class UsageTimer:
    """Shares out time among the requests that are on the cards together."""

    def __init__(self) -> None:
        self.prefill_may_wait = False  # at another server, which does not say when it takes a request up
        self._active: dict[Hashable, Activity] = {}
        self._seconds: defaultdict[Hashable, float] = defaultdict(float)
        self._since, self._lock = time.monotonic(), threading.Lock()

    def set(self, request: Hashable, activity: Activity) -> None:
        with self._lock:
            self._share_out()
            self._active[request] = activity
            if activity == "waiting":
                del self._active[request]

    def seconds(self, request: Hashable) -> float:
        """Gives a request's share so far."""
        with self._lock:
            self._share_out()
            return self._seconds.get(request, 0.0)

    def finish(self, request: Hashable) -> float:
        """Gives a request's whole share, and forgets the request."""
        self.set(request, "waiting")
        with self._lock:
            return self._seconds.pop(request, 0.0)

    def _share_out(self) -> None:
        now = time.monotonic()
        decoding = [one for one, doing in self._active.items() if doing == "decode"]
        sharing = decoding if decoding and self.prefill_may_wait else list(self._active)
        for one in sharing:
            self._seconds[one] += (now - self._since) / len(sharing)
        self._since = now


@dataclass
class Spent:
    """The tokens of a request so far, which count even if it ends in an error."""

    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0


class Answer:
    """Iterating gives Progress and Delta, then the Reply, or raises UserError. Leaving early cancels the work."""

    def __init__(
        self, request: Request, on_end: Callable[["Answer", Reply | UserError], None], timer: UsageTimer
    ) -> None:
        self.request, self.queue_key, self._on_end, self._timer = request, request.queue_key, on_end, timer
        self.model = ModelIdentity()  # known once a backend has it
        self.asked_at = self.stage_since = time.monotonic()
        self.stage: Stage | None = "start"  # None while its text is coming
        self.progress = Progress("decode")  # the latest
        self.outcome: Reply | UserError | None = None
        self.place = 0  # in the queue
        self.spent = Spent()
        self._card_seconds = 0.0  # once it has ended
        self._activity: Activity = "waiting"
        self._attempt = 0  # how often it has been taken back from the backend
        self._cancelled_because = ""
        self._seconds, self._worked = float("inf"), 0.0  # its time limit, and what it had used when it last waited
        self._working_since: float | None = None
        self._first_text_at, self._prompt_tokens = 0.0, 0
        self._echo = request.prefix if request.echo else ""
        self._events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self._wake: Callable[[], object] = lambda: None
        self._stop_work: Callable[[], None] | None = None
        self._out_of_time = 0.0  # the limit, once it has been reached
        self._cancelled = False
        self.notes: list[Note] = []  # about the model, for the reply
        self.ended = threading.Event()
        self._lock = threading.RLock()

    @property
    def has_begun(self) -> bool:
        return bool(self._first_text_at)

    @property
    def card_seconds(self) -> float:
        """The request's share of the backend's time so far."""
        return self._timer.seconds(self) or self._card_seconds

    def hand_to(self, submit: Submit, scorer: Scorer, seconds: float) -> None:
        with self._lock:
            if not self._cancelled:
                self._seconds = seconds
                request = replace(self.request, scorer=scorer)
                self._stop_work = submit(request, functools.partial(self._receive, self._attempt))

    def take_back(self) -> bool:
        """Ends the backend's work on it, to be handed over again. Returns False if it is too late for that."""
        with self._lock:
            if self.has_begun or self._cancelled or self.ended.is_set() or not self._stop_work:
                return False
            self._attempt += 1
            self._stop_work()
            self._stop_work, self._working_since, self._worked = None, None, 0.0
            return True

    def _receive(self, attempt: int, event: Event) -> None:
        with self._lock:
            if attempt == self._attempt:
                self.put(event)

    def put(self, event: Event) -> None:
        with self._lock:
            if self.ended.is_set():
                return
            self._keep_time(is_working=not isinstance(event, Progress) or event.stage in WORKING)
            if isinstance(event, Progress | Delta):
                self._follow(event)
            if isinstance(event, Delta):
                event = event if self._first_text_at else replace(event, text=self._echo + event.text)
                self._first_text_at = self._first_text_at or time.monotonic()
            if isinstance(event, Reply):
                if self._echo and not self._first_text_at:  # the model added nothing to the prefix
                    self.put(Delta(""))
                if event.prompt_tokens or event.completion_tokens:
                    self.spent = Spent(event.prompt_tokens, event.completion_tokens, event.cached_tokens)
                event = self._complete(event)
            if isinstance(event, Reply | UserError):
                self._card_seconds = self._timer.finish(self)
                self.outcome = event
                self.ended.set()
                self._on_end(self, event)
            self._events.put(event)
        with contextlib.suppress(RuntimeError):  # the reader's event loop is gone
            self._wake()

    def _follow(self, event: Progress | Delta) -> None:
        stage = event.stage if isinstance(event, Progress) else None
        self.progress = event if isinstance(event, Progress) else self.progress
        self.place = event.done if isinstance(event, Progress) and stage == "queue" else 0
        if isinstance(event, Delta):
            self.spent.prompt_tokens = self._prompt_tokens
            self.spent.completion_tokens += 1
        elif stage == "prompt":
            self.spent.prompt_tokens, self._prompt_tokens = event.done, event.total
        if stage != self.stage:
            self.stage, self.stage_since = stage, time.monotonic()
        activity: Activity = "decode" if stage is None else "prefill" if stage in ON_THE_CARDS else "waiting"
        if activity != self._activity:
            self._activity = activity
            self._timer.set(self, activity)

    def _keep_time(self, is_working: bool) -> None:
        now = time.monotonic()
        self._worked += now - (self._working_since or now)
        self._working_since = now if is_working else None

    def _complete(self, reply: Reply) -> Reply | UserError:
        reply.first_token_seconds = (self._first_text_at or time.monotonic()) - self.asked_at
        unread = say_unread(name for message in self.request.messages for name in message.unread)
        reply.notes = missed_first([*self.notes, *reply.notes, *self.request.notes, *unread])
        if self._cancelled_because and reply.finish_reason == "cancelled":
            if not reply.text or self.request.low_priority:  # a task would keep the piece as a whole answer
                return UserError(self._cancelled_because)
            reply.finish_reason = "length"
            reply.notes.append(Note(self._cancelled_because, "cancelled", "missed"))
        if self._out_of_time and reply.finish_reason == "cancelled":
            limit = Note(
                "The request reached its time limit of {seconds:g} seconds[ ({@time_limit})].",
                "time_limit",
                "missed",
                seconds=self._out_of_time,
            )
            if not reply.text and not reply.reasoning:
                return UserError(limit, "unavailable")
            if self.request.low_priority:
                (cut := CutOffError(limit, "unavailable")).text_so_far = self._echo + reply.text
                return cut
            reply.finish_reason = "length"
            reply.notes.append(limit)
        add_boxes(reply, self.request, self.model)
        reply.text = self._echo + reply.text
        if reply.reasoning and not reply.text and not reply.tool_calls:
            note = ONLY_THOUGHT["cancelled" if self._out_of_time else reply.finish_reason]
            reply.notes = list(dict.fromkeys([*reply.notes, note]))  # another ShardChat may have said it already
        if self.request.schema is not None and reply.text and reply.finish_reason == "length":
            reply.notes = list(dict.fromkeys([*reply.notes, CUT_JSON]))
        return reply

    def cancel(self, because: str = "") -> None:
        """The Reply still comes, with the text so far. `because` is for a sender who did not cancel it themselves."""
        with self._lock:
            if self.ended.is_set() or self._cancelled:
                return
            self._cancelled, self._cancelled_because = True, because
            if self._stop_work:
                self._stop_work()
            else:
                self.put(Reply(finish_reason="cancelled"))

    def keep_deadline(self) -> None:
        with self._lock:
            self._keep_time(is_working=self._working_since is not None)
            if self._worked > self._seconds and not self._cancelled:
                self._out_of_time = self._seconds
                self.cancel()

    def __iter__(self) -> Iterator[Progress | Delta | Reply]:
        try:
            while not isinstance(event := _checked(self._events.get()), Reply):
                yield event
            yield event
        finally:
            self.cancel()

    async def __aiter__(self) -> AsyncGenerator[Progress | Delta | Reply, None]:
        loop, arrived = asyncio.get_running_loop(), asyncio.Event()
        self._wake = lambda: loop.call_soon_threadsafe(arrived.set)
        try:
            while True:
                arrived.clear()
                while not self._events.empty():
                    yield (event := _checked(self._events.get()))
                    if isinstance(event, Reply):
                        return
                await arrived.wait()
        finally:
            self.cancel()


def _checked(event: Event) -> Progress | Delta | Reply:
    if isinstance(event, UserError):
        raise event
    return event
