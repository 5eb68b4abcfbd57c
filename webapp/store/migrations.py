"""Brings a database up to the current format, one step for each format. A released step is never changed."""

import json
import re
import sqlite3
import string
from collections.abc import Callable

from models.utils.i18n import Text

# Every note that a reply could have in format 1, which stored only the English sentence.
STORED_AS_SENTENCES = [
    Text("Sampled {count} frames of '{name}' at {width}x{height}, from {start} to {end}."),
    Text("This model takes one picture, so it was shown the middle frame of '{name}', at {start}."),
    Text("This model takes one picture, so it was shown only the latest, '{name}'."),
    Text("'{name}' is cut off at {duration}, and was used up to there."),
    Text("'{name}' was dropped with them."),
    Text("Earlier attachments were sampled again, more coarsely, to make room."),
    Text("The conversation outgrew the context of {context:,} tokens: {count} earlier messages were dropped."),
    Text("The answer stopped at the end of the context, {context:,} tokens."),
    Text("The request reached its time limit of {seconds:g} seconds (--time-limit)."),
    Text("A card ran out of memory, so the caches were freed and the request was tried again with less."),
]
FIELDS: dict[str, tuple[str, Callable[[str], object]]] = {  # by format: how a value looks, and how it is read
    "": (".*", str),
    ",": (r"\d[\d,]*", lambda text: int(text.replace(",", ""))),
    "g": (r"\d[\d.e+-]*", float),
}


def _create_format_1(db: sqlite3.Connection) -> None:
    db.execute(
        "CREATE TABLE conversations ("
        "id TEXT PRIMARY KEY, owner TEXT NOT NULL, title TEXT NOT NULL, updated REAL NOT NULL, entries TEXT NOT NULL)"
    )
    db.execute("CREATE INDEX by_owner ON conversations (owner, updated)")
    db.execute("CREATE TABLE settings (name TEXT PRIMARY KEY, value TEXT NOT NULL)")


def _to_format_2(db: sqlite3.Connection) -> None:
    """A list of messages becomes a tree with one branch, and notes get their templates."""
    db.execute("ALTER TABLE conversations ADD COLUMN head TEXT NOT NULL DEFAULT ''")
    for (conversation,) in db.execute("SELECT id FROM conversations").fetchall():
        [(stored,)] = db.execute("SELECT entries FROM conversations WHERE id = ?", [conversation])
        try:
            entries, head = json.loads(stored), ""
        except ValueError:  # one damaged row is left as it is, and must not keep the others from opening
            continue
        for number, entry in enumerate(entries, start=1):
            entry["parent"], entry["id"] = head, (head := str(number))
            entry["notes"] = [with_template(note).to_json() for note in (entry.get("reply") or {}).get("notes", [])]
        db.execute(
            "UPDATE conversations SET entries = ?, head = ? WHERE id = ?", [json.dumps(entries), head, conversation]
        )


STEPS = [_create_format_1, _to_format_2]


def with_template(sentence: str) -> Text:
    """A sentence that fits no template is shown as it is, in every language."""
    for known in STORED_AS_SENTENCES:
        pieces = list(string.Formatter().parse(known.template))
        fields = {name: FIELDS[spec or ""] for _, name, spec, _ in pieces if name}
        pattern = "".join(
            re.escape(words) + (f"(?P<{name}>{fields[name][0]})" if name else "") for words, name, *_ in pieces
        )
        if found := re.fullmatch(pattern, sentence, re.DOTALL):
            return Text(known.template, **{name: read(found[name]) for name, (_, read) in fields.items()})
    return Text(sentence)
