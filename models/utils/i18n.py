"""Text for users that can be translated later, in another process or after it has been stored."""

from collections.abc import Callable, Iterable
from typing import Any


class Text(str):
    """An English string that remembers its template and values. `make locale` collects the templates.

    A value that is itself a Text is translated too. Any other, such as a file's name, is left as it is.
    """

    template: str
    values: dict[str, str | int | float]

    def __new__(cls, template: str, /, **values: object) -> "Text":
        if isinstance(template, Text):
            return template
        kept = {name: _portable(value) for name, value in values.items()}
        text = super().__new__(cls, template.format(**kept) if kept else template)
        text.template, text.values = template, kept
        return text

    def __getnewargs_ex__(self) -> tuple[tuple[str], dict[str, Any]]:
        return (self.template,), self.values

    def translate_with(self, gettext: Callable[[str], str]) -> str:
        values = {name: v.translate_with(gettext) if isinstance(v, Text) else v for name, v in self.values.items()}
        return gettext(self.template).format(**values) if values else gettext(self.template)

    def to_json(self) -> dict[str, Any]:
        values = {name: value.to_json() if isinstance(value, Text) else value for name, value in self.values.items()}
        return {"template": self.template, "values": values}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Text":
        values = {name: cls.from_json(v) if isinstance(v, dict) else v for name, v in stored["values"].items()}
        return cls(stored["template"], **values)


class Omission(Text):
    """A note that a part of what was asked about, or of the answer, is missing."""


class Alarm(Text):
    """A note that a model's answers cannot be trusted. Every reply carries it."""


def omissions_first(notes: Iterable[str]) -> list[str]:
    return sorted(dict.fromkeys(notes), key=lambda note: not isinstance(note, Omission))


def _portable(value: object) -> str | int | float:
    """Only what can be pickled and stored as JSON. An error that was raised with a Text stands for that Text."""
    if isinstance(value, Exception) and value.args and isinstance(value.args[0], Text):
        return value.args[0]
    return value if isinstance(value, Text | int | float) else str(value)


def two_sentences(first: str, second: str) -> Text:
    """Languages differ in what goes between sentences."""
    return Text("{first} {second}", first=first, second=second)
