"""Gives each request its drafters."""

import contextlib
import re
from collections.abc import Container

from ...errors import UserError
from ...media.loader import MediaLoader
from ..runner import ModelRunner
from ..sequence import Sequence
from .base import Drafter
from .head import HeadDrafter
from .length import Costs, Speculation
from .lookup import IN_A_PAGE, IN_A_PREDICTION, PREDICTION, ConversationLookup, ForcedTokens, TextLookup
from .model import ModelDrafter, SmallModel

# What one more token in a step costs, as a share of the step. On an H100, 31 more add 1.2 steps' time to the 7B's.
# On a CPU with AVX2, each of three more adds 0.1 to a step of SmolVLM2-256M, and each of seven more 0.17.
ON_A_CARD, ON_A_CPU = 0.04, 0.15
FOR_EXPERTS = 0.3  # more, since each token reads experts of its own
MOST_PAGES = 4  # a question about more pages is no transcription
LONGEST_TEXT = 200_000  # characters of a prediction or of pages
LINE_END = re.compile(r"(?<![.:!?])\r?\n")  # within a paragraph, where a transcription has a space


class Drafting:
    def __init__(self, runner: ModelRunner, loader: MediaLoader) -> None:
        self.runner, self.loader = runner, loader
        per_token = ON_A_CPU if runner.plan.on_cpu else ON_A_CARD
        self.costs = Costs(per_token + (FOR_EXPERTS if runner.plan.footprint.has_experts else 0))
        self.small_model: SmallModel | None = None  # the one that --draft names

    def forget(self, scopes: Container[str]) -> None:
        """Drops what the drafters have cached for these conversations or users."""
        if self.small_model:
            self.small_model.caches.forget(scopes)

    def for_sequence(self, sequence: Sequence) -> Speculation:
        """Called in the request's own thread, once its prompt is known. It must not touch the cards."""
        drafters: list[Drafter] = []
        if sequence.completion.has_grammar:
            drafters.append(ForcedTokens(sequence.completion.forced_tokens))
        texts = [
            (PREDICTION, sequence.request.prediction, IN_A_PREDICTION),
            ("page", self._text_layer(sequence), IN_A_PAGE),
        ]
        for source, text, priors in texts:
            if text:
                family = self.runner.family
                tokens = family.tokenize(family.as_plain_text(text[:LONGEST_TEXT]))
                drafters.append(TextLookup(tokens, sequence.num_tokens, source, priors))
        drafters.append(ConversationLookup(sequence.keys))
        if self.small_model:
            drafters.append(ModelDrafter(self.small_model, sequence, self.costs))
        if self.runner.draft_head:
            drafters.append(HeadDrafter(self.runner.draft_head, sequence))
        return Speculation(drafters, self.costs)

    def _text_layer(self, sequence: Sequence) -> str:
        """The text of the PDF pages that the model is shown, if those are few."""
        pages = [view.media for view in sequence.prompt.views if view.media.source.reader == "pdfium"]
        texts: list[str] = []
        for page in pages if len(pages) <= MOST_PAGES else ():
            with contextlib.suppress(UserError):  # the answer only comes later without it
                numbers = [page.source.pages[0].number]
                texts.append(self.loader.read("pdf_texts", page.attachment, sequence.cancelled, numbers))
        return LINE_END.sub(" ", "\n".join(texts)).replace("\r", "")
