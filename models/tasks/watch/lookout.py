"""Has the model look at a camera's frame for all the things, by the judge that scans and searches use."""

import contextlib
import threading
from collections.abc import Callable

import numpy as np

from ...conversation import Message, Request, Sender
from ...errors import UserError
from ...index.index import Index
from ...index.vectors import PLACE, Moments
from ...media.source import DecodedFrames
from ...notes import Note
from ...results import Reply
from ...serving.manager import Manager
from ...settings import Generation
from ...utils.cache import Cache
from ...utils.slots import Slots
from ..asker import Asker
from ..judge import Judge, Judgement
from ..phrases import thing_in

SENDER = Sender("(watch)", "(watch)", "watch")
SENTENCE_TOKENS = 48
MAY_MISS = Note("This model is not sure of its answers, and can miss a thing in plain view.", "unsure_model")


class Lookout:
    """Cameras take turns at the model, a frame at a time. Its requests have a low priority, so chat goes first."""

    def __init__(
        self,
        manager: Manager,
        things: list[str],
        generation: Generation,
        stopped: threading.Event,
        warn: Callable[[Note], None],
    ) -> None:
        self._manager = manager
        self._things = things
        self._generation = generation.replace(fps=None, max_frames=None, sampling="even", speech="off", thinking="off")
        self._stopped = stopped
        self._warn = warn
        self._fingerprint: str | None = None
        self._lock = threading.Lock()

    def prepare(self) -> None:
        """Waits for the model and tries it, unless this one has been tried."""
        manager = self._manager
        with self._lock:
            if self._fingerprint == manager.fingerprint:
                return
            backend = manager.wait_until_ready(self._stopped, lambda _: None)
            cache = Cache().of("")
            self._asker = Asker(manager, backend, self._stopped, True, cache, SENDER)
            self._turns = Slots(1 if self._asker.on_cpu else self._asker.width)
            index = manager.media.index(manager.cache.of(""), self._stopped, lambda _: None)
            self._judges = [
                Judge(self._asker, index, thing, self._generation, lambda _: None) for thing in self._things
            ]
            self._fingerprint = backend.fingerprint
        for judge in self._judges:
            for note in judge.notes() + ([] if judge.calibration.is_sure else [MAY_MISS]):
                self._warn(note)

    def judge(self, frame: DecodedFrames) -> dict[str, Judgement | None]:
        """The first question goes alone, so that the others find the frame encoded."""
        self.prepare()
        judges = self._judges
        requests = [(judge, judge.request(frame)) for judge in judges if not judge.calibration.fault]
        with self._turns.take(self._stopped):
            replies = dict([*self._asker.send(requests[:1]), *self._asker.send(requests[1:])])
        embedded: list[Moments] = []

        def moments_of(index: Index) -> Moments:
            embedded[:] = embedded or [Moments.of(np.zeros(1, PLACE), index.embed(frame.pictures))]
            return embedded[0]

        verdicts = {}
        for thing, judge in zip(self._things, judges, strict=True):
            if isinstance(reply := replies.get(judge), UserError):
                raise reply
            answer = judge.read(reply) if reply else {}
            verdict = judge.decide(answer, index_agrees=True)
            if verdict and verdict.is_found:  # the index is asked only where it could overrule the model
                verdict = judge.decide(answer, judge.ask_index(moments_of)(0))
            verdicts[thing] = verdict if reply or judge.has_index else None
            for note in judge.notes():
                if note.code != "no_verdict":
                    self._warn(note)
        return verdicts

    def describe(self, frame: DecodedFrames, thing: str) -> str:
        """Gives a sentence about a frame. An event is told even if the model fails at this."""
        about = f" It shows {thing_in(thing)}." if thing_in(thing) else ""
        text = f"This is a frame from a camera.{about} Say in one short sentence what is happening."
        generation = self._generation.replace(temperature=0, max_new_tokens=SENTENCE_TOKENS)
        request = Request((Message("user", (frame, text)),), generation)
        with contextlib.closing(self._asker.send([(0, request)])) as outcomes:
            [(_, reply)] = outcomes
        return (" ".join(reply.text.split()) if isinstance(reply, Reply) else "") or f"In view: {thing}"
