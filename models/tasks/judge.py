"""Finding a thing: the one rule by which a scan and a search decide whether it is in a frame.

The model is first tried on pictures whose answers are known, and its verdict is worth what that trial showed:

- One that is right and sure is taken at its word, and only such a one can show that a thing is absent.
- A weakly calibrated one must pass the threshold that the trial set, and the index must agree.
- One that fails has no verdict, and the index stands in for it.
"""

import bisect
import math
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

from ..conversation import Attachment, Message, Request
from ..errors import UserError
from ..index.index import Index, IndexModelError
from ..index.ranking import Ranking, Span, rank
from ..index.rivals import Rivals, as_caption
from ..index.vectors import Moments
from ..media.frames import as_attachment
from ..media.source import Media
from ..notes import Note, Text
from ..results import Reply
from ..settings import Generation
from . import odds
from .asker import Asker
from .footage import RecordingPart
from .pace import TaskProgress
from .phrases import thing_in

WORD_TOKENS = 8  # enough for a yes in bold, and to tell one from an apology
KEYED_TOKENS = 4  # the limit in the keys of stored answers. They hold only the first word, so a longer one keeps them
NEAREST = 3
INDEX_SCORE = 0.6  # of a frame that only the index has judged
FAULTS: dict[odds.Fault, Note] = {
    "language": Note("This model cannot judge pictures in the language of the question. Ask in English.", "no_judge"),
    "blanks": Note("This model cannot judge it, since it also finds it in blank pictures.", "no_judge"),
    "example": Note(
        "This model cannot compare pictures, since it did not tell the example from a blank picture.", "no_judge"
    ),
}


@dataclass(frozen=True)
class Judgement:
    """What is decided about one frame."""

    score: float  # 0.5 at the threshold, and near 1 far above it
    is_found: bool
    is_overruled: bool = False  # whether the model saw the thing, and the index did not agree


class Judge:
    """Judges frames for one thing. The caller asks the model each frame's `request`, and brings the answer here."""

    def __init__(
        self,
        asker: Asker,
        index: Index,
        find: str,
        generation: Generation,
        report: Callable[[TaskProgress], None],
        example: Media | None = None,
    ) -> None:
        """`find` is a thing or a question. With an `example`, it is a question about that and a second picture."""
        report(TaskProgress(Text("Trying the model on pictures whose answers are known")))
        self._asker = asker
        self._index = index
        self._find = find
        self.question = odds.question(find)
        if generation.thinking == "on":
            generation = generation.replace(thinking="off")
        self.generation = generation.replace(temperature=0, max_new_tokens=KEYED_TOKENS, seed=None)
        self._for_requests = self.generation.replace(max_new_tokens=WORD_TOKENS)
        self._example = [example.attachment] if example else []
        self.key = (self.generation.model_dump(), example and example.pixels_key)  # all else that an answer depends on
        if example:
            [itself] = self._try([("example", example.attachment, find)])
            self.calibration = odds.against_example(itself, self._try_drawings([(one, find) for one in odds.BLANKS]))
        else:
            self.calibration = odds.calibrate(find, self._try_drawings)
        self._rivals: Rivals | None = None
        self._index_error: UserError | None = None
        self._is_unchecked = False  # whether a weakly calibrated model has gone without the index
        self._unclear = 0  # frames to which the model said neither yes nor no
        self._had_no_odds = False

    def _try_drawings(self, pairs: list[tuple[odds.Drawing, str]]) -> list[odds.Verdict]:
        return self._try([(drawing, as_attachment(odds.draw(drawing), drawing), thing) for drawing, thing in pairs])

    def _try(self, cases: list[tuple[str, Attachment, str]]) -> list[odds.Verdict]:
        """Asks about known cases, each of which is a name, a picture and a thing."""
        asked = [
            (("drawing", name, odds.question(thing), *self.key), self.request(picture, odds.question(thing)))
            for name, picture, thing in cases
        ]
        return [odds.Verdict(kept["odds"], kept["word"]) for kept in self._asker.answers(asked, self.read)]

    def request(self, picture: Attachment, question: str = "") -> Request:
        message = Message[Attachment]("user", (*self._example, picture, question or self.question))
        return Request((message,), self._for_requests, logprobs=odds.ALTERNATIVES)

    @staticmethod
    def read(reply: Reply) -> dict[str, Any]:
        """Returns what is remembered of a reply, which is the answer that `decide` takes."""
        return asdict(odds.Verdict.of(reply))

    def ask_index(self, moments_of: Callable[[Index], Moments]) -> Callable[[float], bool]:
        """Returns whether the index agrees, as a function of the time in one video.

        It is asked only where it is needed, and never about a state, such as an open door.
        """
        is_unaided = bool(self.calibration.fault)
        thing = thing_in(self._find)
        if thing and (self.calibration.is_weak or is_unaided) and not self._index_error:
            try:
                self._rivals = self._rivals or Rivals(self._index, thing, is_unaided)
                moments = moments_of(self._index)
                agrees = self._rivals.agree(moments)
                starts = moments.places["start"].tolist()
                return lambda time: bool(agrees[max(0, bisect.bisect(starts, time) - 1)])
            except IndexModelError as error:
                self._index_error = error
                self._is_unchecked = not is_unaided
        return lambda _: not is_unaided

    def decide(self, answer: dict[str, Any], index_agrees: bool) -> Judgement | None:
        """Judges one frame. There is no judgement if the model said neither yes nor no."""
        if self.calibration.fault:
            return Judgement(INDEX_SCORE, is_found=index_agrees)
        verdict = odds.Verdict(answer["odds"], answer["word"])
        margin = self.calibration.margin(verdict)
        if margin is None:
            self._unclear += 1
            return None
        self._had_no_odds |= verdict.odds is None
        score = 1 / (1 + math.exp(-margin))
        return Judgement(score, is_found=margin > 0 and index_agrees, is_overruled=margin > 0 and not index_agrees)

    @property
    def has_index(self) -> bool:
        """Whether the index has answered about this thing."""
        return bool(self._rivals and not self._index_error)

    @property
    def shows_absence(self) -> bool:
        """Whether a thing is absent if the model has found it in none of the frames so far."""
        return self.calibration.is_sure and not self._unclear

    def nearest(self, parts: list[RecordingPart]) -> list[float]:
        """The times on the timeline that the index finds likeliest, the best first. There are none if it fails."""
        if self._index_error or not parts:
            return []
        try:
            [query] = self._index.embed([as_caption(thing_in(self._find) or self._find)])
            spans = [Span(self._index.of_video(part.in_range), part.start, part.end) for part in parts]
        except UserError as error:
            self._index_error = error
            return []
        peaks, _ = rank(Ranking(spans), query, NEAREST)
        return [parts[peak.span].on_timeline(peak.time) for peak in peaks]

    def notes(self) -> list[Note]:
        notes = []
        if self.calibration.fault:
            notes.append(FAULTS[self.calibration.fault])
        if self._had_no_odds:
            notes.append(
                Note("The backend gives no odds of yes and no, so the model was taken at its word.", "no_odds")
            )
        if self._unclear:
            notes.append(
                Note("The model said neither yes nor no to {count} frames.", "no_verdict", count=self._unclear)
            )
        if self._index_error:
            notes.append(Note("The index could not be asked. {cause}", "no_index", cause=self._index_error))
        if self._is_unchecked:
            notes.append(
                Note("This model leans towards yes, so without the index its matches may be false.", "unsure_model")
            )
        return notes
