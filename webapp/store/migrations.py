"""Brings a database up to the current format, one step for each format. A released step is never changed."""

import contextlib
import json
import re
import sqlite3
import string
from collections.abc import Callable
from typing import Any

from models.errors import UserError
from models.notes import Text
from webapp.store.conversation import File

DurationOf = Callable[[str, str, File], float]  # of a video, given its owner and its conversation

# Every note that a reply could have in format 1, which stored only the English sentence.
STORED_AS_SENTENCES = [
    "Sampled {count} frames of '{name}' at {width}x{height}, from {start} to {end}.",
    "This model takes one picture, so it was shown the middle frame of '{name}', at {start}.",
    "This model takes one picture, so it was shown only the latest, '{name}'.",
    "'{name}' is cut off at {duration}, and was used up to there.",
    "'{name}' was dropped with them.",
    "Earlier attachments were sampled again, more coarsely, to make room.",
    "The conversation outgrew the context of {context:,} tokens: {count} earlier messages were dropped.",
    "The answer stopped at the end of the context, {context:,} tokens.",
    "The request reached its time limit of {seconds:g} seconds (--time-limit).",
    "A card ran out of memory, so the caches were freed and the request was tried again with less.",
]
# The notes that format 3 words otherwise, by their templates in format 2.
REWORDED = {
    "No more fit at a readable size. Choose other pages with --pages, or with From and To in the page.": (
        "No more fit at a readable size. Choose other pages with --pages."
    ),
    "'{name}' was shrunk from {size} to {shrunk}. For small details, ask about a part: "
    "drag a box on it in the page, or give --crop.": (
        "'{name}' was shrunk from {size} to {shrunk}. For small details, ask about a part of it (--crop)."
    ),
}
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


def _to_format_3(db: sqlite3.Connection) -> None:
    """Each conversation gets a format of its own, and goes through `entries_in_format_3` when it is first opened."""
    db.execute("ALTER TABLE conversations ADD COLUMN format INTEGER NOT NULL DEFAULT 2")


STEPS = [_create_format_1, _to_format_2, _to_format_3]


def entries_in_format_3(entries: list[dict[str, Any]], duration_of: Callable[[File], float]) -> list[dict[str, Any]]:
    """What was chosen of each file becomes its `selection`, and every video gets its place among its message's."""
    for entry in entries:
        videos = [file for file in entry.get("focus", []) if file["kind"] == "video"]
        if videos and not entry.get("time_range"):  # format 1 gave each video the same part
            start, end = videos[0].get("start"), videos[0].get("end")
            entry["time_range"] = [f"each {start or 0:.10g}" if len(videos) > 1 else start, end]
        entry["notes"] = [_reworded(note) for note in entry.get("notes", [])]
        for name in ("files", "focus"):
            entry[name] = _placed([_with_selection(file) for file in entry.get(name, [])], duration_of)
        if scan := entry.get("scan"):  # a scan watched the whole of each file, whatever a question had chosen of it
            scan["files"] = [_with_selection(file) for file in scan["files"]]
            for file in scan["files"]:
                file["selection"] = {"clock": file["selection"].get("clock", "")}
    return entries


def _reworded(note: dict[str, Any]) -> dict[str, Any]:
    values = {name: _reworded(value) if isinstance(value, dict) else value for name, value in note["values"].items()}
    return {"template": REWORDED.get(note["template"], note["template"]), "values": values}


def _with_selection(stored: dict[str, Any]) -> dict[str, Any]:
    file = {name: value for name, value in stored.items() if value is not None}
    names = {
        "start": "start",
        "end": "end",
        "time": "time",
        "crop": "crop",
        "omitted": "omitted",
        "page_range": "pages",
    }
    selection = {new: file.pop(old) for old, new in names.items() if old in file}
    return file | {"selection": selection | ({"clock": file["clock"]} if file.get("clock_source") == "user" else {})}


def _placed(files: list[dict[str, Any]], duration_of: Callable[[File], float]) -> list[dict[str, Any]]:
    offset = 0.0
    for video in (file for file in files if file["kind"] == "video" and "duration" not in file):
        with contextlib.suppress(UserError):  # a file that has been lost has no length, and the rest still opens
            video |= {"offset": offset, "duration": round(duration_of(File.model_validate(video)), 3)}
            offset = round(offset + video["duration"], 3)
    return files


def with_template(sentence: str) -> Text:
    """A sentence that fits no template is shown as it is, in every language."""
    for known in STORED_AS_SENTENCES:
        pieces = list(string.Formatter().parse(known))
        fields = {name: FIELDS[spec or ""] for _, name, spec, _ in pieces if name}
        pattern = "".join(
            re.escape(words) + (f"(?P<{name}>{fields[name][0]})" if name else "") for words, name, *_ in pieces
        )
        if found := re.fullmatch(pattern, sentence, re.DOTALL):
            return Text(known, **{name: read(found[name]) for name, (_, read) in fields.items()})
    return Text(sentence)
