"""Messages for users, kept as data until a front end words them in its own terms and language.

A template has three kinds of piece:

- `{name}` or `{count:,}` is a value. A value that is itself a Text is worded too, and any other is left as it is.
- `{@max_frames}` or `{@sampling:even}` is an option, by its name in the settings, and `{@scan:find}` is a command.
  The terminal shows a flag, Python a keyword, the page a field's label and the API a request's field.
- `[ Raise {@context}.]` is advice. A front end that lacks an option in it leaves all of it out. Outside advice, such
  an option is shown as the flag by which the server's operator knows it.
"""

import re
from collections.abc import Callable, Collection, Iterable
from typing import Any, Literal, Self

# routine: a thing was done as asked. The page folds it away, and the terminal keeps it for --verbose.
# warning: a choice, a doubt or a cost that the user may not expect.
# missed: a part of what was asked about, or of the answer, is missing.
# alarm: the model's answers cannot be trusted, so every reply carries it.
Level = Literal["routine", "warning", "missed", "alarm"]
Terms = Callable[[str, str], str | None]  # a front end's words for an option and its value, or None if it lacks it
Gettext = Callable[[str], str]

COMMANDS = ("ask", "scan", "search", "watch", "doctor")
PIECE = re.compile(
    r"\[(?P<advice>[^\[\]]*)\]|(?P<ticks>`?)\{(?P<name>@?\w+)(?::(?P<spec>(?:[^{}]|\{\w+\})*))?\}(?P=ticks)"
)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def as_flag(name: str, value: str) -> str:
    if name in COMMANDS:
        return f"{name} {flag(value)}" if value else name
    return f"{flag(name)} {value}" if value else flag(name)


def as_keyword(name: str, value: str) -> str:
    if name == "doctor":
        return "`shardchat doctor`"
    if name in COMMANDS:
        return f"`{name}({value}=...)`" if value else f"`{name}()`"
    if not value:
        return f"`{name}`"
    return f"`{name}={value}`" if value.isdigit() else f'`{name}="{value}"`'


# The Python API has its own copy of this package, as `shardchat.models`. So all that it returns or raises has keywords.
OWN_TERMS: Terms = as_keyword if __name__.startswith("shardchat.") else as_flag


class _NotOfferedError(Exception):
    """A piece of advice names an option that the front end lacks."""


class Text(str):
    """An English string that remembers its template and values. `make locale` collects the templates."""

    template: str
    values: dict[str, Any]

    def __new__(cls, template: str, /, **values: object) -> Self:
        kept = {name: _portable(value) for name, value in values.items()}
        if isinstance(template, Text):
            kept = template.values
            template = template.template
        text = super().__new__(cls, _fill(template, kept, OWN_TERMS, str))
        text.template = template
        text.values = kept
        return text

    def __reduce__(self) -> tuple[Any, ...]:
        return from_json, (self.to_json(),)

    def worded(self, terms: Terms, gettext: Gettext = str) -> str:
        return _fill(gettext(self.template), self.values, terms, gettext)

    def to_json(self) -> dict[str, Any]:
        values = {name: value.to_json() if isinstance(value, Text) else value for name, value in self.values.items()}
        return {"template": self.template, "values": values}


class Note(Text):
    """Something that goes with a result. Code tells notes apart by `code` and `level`, and never by their words."""

    code: str
    level: Level

    def __new__(cls, template: str, code: str, level: Level = "warning", /, **values: object) -> Self:
        note = super().__new__(cls, template, **values)
        note.code = code
        note.level = level
        return note

    @classmethod
    def of(cls, text: str) -> "Note":
        """Takes any text as a note. One that came without a level, as from an older server, is shown."""
        if isinstance(text, Note):
            return text
        return cls(text if isinstance(text, Text) else Text("{text}", text=text), "other")

    def to_json(self) -> dict[str, Any]:
        return {"code": self.code, "level": self.level, **super().to_json()}

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: object) -> Any:
        """A field of this type holds the note itself, and is dumped as a string."""
        from pydantic_core import core_schema  # late, since the decoders need no pydantic

        as_string = core_schema.plain_serializer_function_ser_schema(str)
        return core_schema.no_info_plain_validator_function(cls.of, serialization=as_string)


def from_json(stored: dict[str, Any], out_of_reach: Collection[str] = ()) -> Text:
    """Reads what `to_json` gave. No front end will offer the options that are `out_of_reach`."""
    values = {f"@{name}": "" for name in re.findall(r"\{@(\w+)", stored["template"]) if name in out_of_reach}
    for name, value in stored["values"].items():
        values[name] = from_json(value, out_of_reach) if isinstance(value, dict) else value
    text = Text(stored["template"], **values)
    return Note(text, stored["code"], stored["level"]) if "code" in stored else text


def option_name(name: str, value: object = "") -> Text:
    """Names an option that is known only at run time, to be a value of another Text."""
    piece = "{@" + name + ":{value}}"
    return Text(piece, value=value)


def listed(texts: Iterable[str], separator: str = ", ") -> Text:
    """Joins texts so that each can still be worded."""
    values = {f"item{number}": text for number, text in enumerate(texts)}
    return Text(separator.join("{" + name + "}" for name in values), **values)


def two_sentences(first: str, second: str) -> Text:
    """Joins two sentences by a template, since languages differ in what goes between them."""
    return Text("{first} {second}", first=first, second=second)


def is_routine(note: Note) -> bool:
    return note.level == "routine"


def missed_first(notes: Iterable[Note]) -> list[Note]:
    """Gives each note once, beginning with those on what was missed."""
    return sorted(dict.fromkeys(notes), key=lambda note: note.level != "missed")


def _portable(value: object) -> str | int | float:
    """Keeps only what can be stored as JSON. An error that was raised with a Text stands for that Text."""
    if isinstance(value, Exception) and value.args and isinstance(value.args[0], Text):
        return value.args[0]
    return value if isinstance(value, Text | int | float) else str(value)


def _fill(template: str, values: dict[str, Any], terms: Terms, gettext: Gettext, is_advice: bool = False) -> str:
    """Fills in a template in one pass, so a file's name that looks like a piece stays as it is."""

    def advice(piece: re.Match[str]) -> str:
        names = [inner["name"] for inner in PIECE.finditer(piece["advice"])]
        if not any(name in values or name.startswith("@") for name in names):
            return piece[0]
        try:
            return _fill(piece["advice"], values, terms, gettext, is_advice=True)
        except _NotOfferedError:
            return ""

    def option(name: str, spec: str) -> tuple[str, str]:
        value = _fill(spec, values, terms, gettext)
        is_out_of_reach = f"@{name}" in values
        words = None if is_out_of_reach else terms(name, value)
        if words is None and is_advice:
            raise _NotOfferedError
        return words or as_flag(name, value), as_flag(name, value)

    def field(piece: re.Match[str]) -> str:
        name = piece["name"]
        spec = piece["spec"] or ""
        if name.startswith("@"):
            words, in_terminal = option(name[1:], spec)
        elif name not in values:
            return piece[0]
        elif isinstance(value := values[name], Text):
            words = _fill(gettext(value.template), value.values, terms, gettext, is_advice)
            in_terminal = value.worded(as_flag, gettext) if piece["ticks"] else words
        else:
            words = in_terminal = format(value, spec)
        ticks = piece["ticks"] if words == in_terminal else ""  # other front ends have marks of their own
        return ticks + words + ticks

    return PIECE.sub(lambda piece: field(piece) if piece["name"] else advice(piece), template)
