"""What a batch is told to do besides asking, and what it gives back."""

from pathlib import Path

from pydantic import Field, computed_field

from ...notes import Note
from ...results import Result, internal, optional
from ...settings import Options


class BatchOptions(Options):
    output: Path | None = None
    overwrite: bool = False
    captions: bool = False
    each_page: bool = False


class CaptionCounts(Result):
    written: int = 0
    kept: int = 0  # those that were there already
    failed: int = 0


class BatchSummary(Result):
    """The counts that `batch --json` prints."""

    output: str = ""
    model: str | None = None
    files: int = 0  # the items
    answered: int = 0  # in this run
    resumed: int = 0
    failed: int = 0  # of all rows in the output
    partial: int = 0
    graded: int = 0
    correct: int = 0
    ungraded: int = internal(0)  # rows that failed, and so are neither right nor wrong
    captions: CaptionCounts | None = None
    notes: list[Note] = Field(default_factory=list)
    error: str = optional("")  # why the batch stopped

    @computed_field  # type: ignore[prop-decorator]
    @property
    def accuracy(self) -> float | None:
        return self.correct / self.graded if self.graded else None
