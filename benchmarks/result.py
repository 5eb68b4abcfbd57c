"""One measurement, beside its baseline and its target."""

from dataclasses import dataclass


class CannotRunError(Exception):
    """The machine or the flags lack something that a benchmark needs. That counts as a failure."""


@dataclass(frozen=True)
class Result:
    measure: str
    baseline: float
    ours: float
    least: float | None = None  # bounds on ours / baseline
    most: float | None = None

    @property
    def ratio(self) -> float:
        return self.ours / self.baseline

    @property
    def met(self) -> bool:
        return (self.least or 0) <= self.ratio <= (self.most or float("inf"))

    def __str__(self) -> str:
        target = ", ".join(f"at {name} {bound:.3g}" for name in ("least", "most") if (bound := getattr(self, name)))
        verdict = f" ({target}: {'met' if self.met else 'MISSED'})" if target else ""
        return (
            f"{self.measure}: baseline {self.baseline:.5g}, measured {self.ours:.5g}, ratio {self.ratio:.2f}{verdict}"
        )
