"""What a batch is told to do besides asking, and what it gives back."""

import functools
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, computed_field

from ...notes import Note
from ...results import Result, internal, optional
from ...settings import Options

ROLES = ("file", "prompt", "options", "expected")
Z_95 = 1.959964


def _as_pairs(given: Any) -> tuple[str, ...]:
    """Python may give a dict, whose values are a column or several."""
    if isinstance(given, Mapping):
        named = {role: one if isinstance(one, list | tuple) else [one or ""] for role, one in given.items()}
        given = [f"{role}={column}" for role, columns in named.items() for column in columns]
    pairs = (given,) if isinstance(given, str) else tuple(given)
    for pair in pairs:
        role, sign, _ = str(pair).partition("=")
        if role not in ROLES or not sign:
            raise ValueError(f"'{pair}' is not NAME=COLUMN, where NAME is file, prompt, options or expected")
    return pairs


class BatchOptions(Options):
    output: Path | None = None
    overwrite: bool = False
    captions: bool = False
    each_page: bool = False
    column: Annotated[tuple[str, ...], BeforeValidator(_as_pairs)] = ()
    media_root: Path | None = None
    group_by: str = ""

    @functools.cached_property
    def named_columns(self) -> dict[str, tuple[str, ...]]:
        """The columns that are named for each role. `file=` names none, and so says that no further one is meant."""
        named: dict[str, tuple[str, ...]] = {}
        for role, _, column in (pair.partition("=") for pair in self.column):
            named[role] = (*named.get(role, ()), column) if column else named.get(role, ())
        return named


class CaptionCounts(Result):
    written: int = 0
    kept: int = 0  # those that were there already
    failed: int = 0


class Score(Result):
    """How many of some graded rows are correct."""

    correct: int = 0
    graded: int = 0

    @computed_field  # type: ignore[prop-decorator]
    @property
    def accuracy(self) -> float | None:
        return self.correct / self.graded if self.graded else None

    def wilson_interval(self) -> tuple[float, float] | None:
        """Wilson's 95% interval of the accuracy, which also holds for few rows and near 0 or 1."""
        if not self.graded:
            return None
        middle = self.correct + Z_95**2 / 2
        spread = Z_95 * math.sqrt(self.correct * (self.graded - self.correct) / self.graded + Z_95**2 / 4)
        total = self.graded + Z_95**2
        return round((middle - spread) / total, 4) + 0.0, round((middle + spread) / total, 4)  # adding ends a -0.0


class BatchSummary(Score):
    """The counts that `batch --json` prints."""

    output: str = ""
    model: str | None = None
    files: int = 0  # the items
    answered: int = 0  # in this run
    resumed: int = 0
    failed: int = 0  # of all rows in the output
    partial: int = 0
    unreadable: int = 0  # answers from which no choice can be read. They count as wrong
    ungraded: int = internal(0)  # rows that failed, and so are neither right nor wrong
    groups: dict[str, Score] = Field(default_factory=dict)
    captions: CaptionCounts | None = None
    notes: list[Note] = Field(default_factory=list)
    error: str = optional("")  # why the batch stopped

    @computed_field  # type: ignore[prop-decorator]
    @property
    def interval(self) -> tuple[float, float] | None:
        return self.wilson_interval()

    @computed_field  # type: ignore[prop-decorator]
    @property
    def group_intervals(self) -> dict[str, tuple[float, float] | None]:
        return {name: score.wilson_interval() for name, score in self.groups.items()}
