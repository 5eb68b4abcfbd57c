"""Finds a mark, such as a tag or a stop string, in text that arrives in pieces."""

from collections.abc import Collection


def unfinished(text: str, marks: Collection[str]) -> int:
    """Where an end of the text begins that may yet grow into one of the marks. The text's length if none does."""
    starts = range(max(0, len(text) - max(map(len, marks), default=0)), len(text))
    return next((at for at in starts if any(mark.startswith(text[at:]) for mark in marks)), len(text))
