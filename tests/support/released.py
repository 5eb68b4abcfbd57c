"""The data that releases wrote, and how it is compared with today's."""

from pathlib import Path

DATA = Path(__file__).parents[1] / "data"


def as_then(now, then):
    """Without the fields that have been added since."""
    if isinstance(then, dict):
        return {name: as_then(now[name], value) for name, value in then.items()}
    return [as_then(*pair) for pair in zip(now, then, strict=True)] if isinstance(then, list) else now
