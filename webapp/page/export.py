"""The versions of a conversation that are on show, as a file."""

import json
import re
from collections.abc import Mapping
from html import escape
from typing import Any

from models.media.fit.words import as_text
from models.media.footage.recordings import Recording
from models.notes import Note
from models.results import Reply
from models.serving.prepare import with_times
from models.tasks.scan.formats import FORMATS
from models.tasks.scan.report import Thumbnails, as_html
from models.tasks.scan.timeline import Timeline
from models.utils.time_of_day import later
from models.utils.units import format_time
from webapp.http.language import Translator
from webapp.media import recordings
from webapp.page import details
from webapp.page.labels import Labels
from webapp.store.conversation import Conversation, Entry, File, StoredScan, not_stored

VERSION = 1  # of the JSON, which does not follow the database's format


def as_json(conversation: Conversation, timelines: Mapping[str, Timeline]) -> str:
    """`timelines` has those of the scans, by their entries' ids."""
    attached = [file for entry in conversation.path() for file in entry.files]
    placed = {one.index: one for one in recordings.of(attached)}
    messages = [
        {"role": entry.role, "text": entry.text}
        | ({"reply": _reply_json(entry.reply, placed)} if entry.reply else {})
        | {"files": [*map(_file_json, entry.files)], "focus": [*map(_file_json, entry.focus)]}
        | ({"frames": [*map(_file_json, entry.frames)]} if entry.frames else {})
        | {name: text for name in ("reasoning", "error") if (text := getattr(entry, name))}
        | ({"scan": _scan_json(entry.scan, timelines[entry.id])} if entry.scan else {})
        for entry in conversation.path()
    ]
    return json.dumps(
        {"version": VERSION, "title": conversation.title, "messages": messages}, ensure_ascii=False, indent=2
    )


def _reply_json(reply: Reply, placed: Mapping[int, Recording]) -> dict[str, Any]:
    timed = with_times(reply, placed)
    left_out = {"text", *not_stored(reply)}
    if timed.videos is not None:
        left_out.discard("transcript")
    return timed.model_dump(mode="json", exclude=left_out, exclude_none=True)


def _file_json(file: File) -> dict[str, Any]:
    """A file's selection stands beside its other fields, and what does not apply to it is left out."""
    chosen = file.selection
    fields = file.model_dump(mode="json", exclude={"id", "url", "duration", "selection"}, exclude_defaults=True)
    selected: dict[str, Any] = {"start": chosen.start, "end": chosen.end, "time": chosen.time, "crop": chosen.crop}
    selected |= {
        "page_range": chosen.pages or None,
        "omitted": chosen.omitted or None,
        "clock": later(file.clock, 0) or None,
    }
    return fields | {name: value for name, value in selected.items() if value is not None}


def _scan_json(scan: StoredScan, timeline: Timeline) -> dict[str, Any]:
    return {"state": scan.state, "options": scan.options.model_dump(), **timeline.to_json()}


def scan_as(
    ending: str, scan: StoredScan, timeline: Timeline, t: Translator, thumbnails: Thumbnails = lambda _: b""
) -> str:
    """Writes a scan in one of the formats of `scan --output`."""
    notes = [*timeline.notes]
    if scan.state != "finished":
        notes.append(Note("This scan is not finished.", "scan_unfinished", "missed"))
    worded = notes if ending in (".html", ".json") else [t(note) for note in notes]
    timeline = timeline.model_copy(update={"notes": worded})
    return as_html(timeline, thumbnails, t) if ending == ".html" else FORMATS[ending](timeline)


def as_markdown(conversation: Conversation, timelines: Mapping[str, Timeline], labels: Labels) -> str:
    t = labels.t
    names, blocks = {"user": t("You"), "assistant": t("Answer")}, [f"# {conversation.title}"]
    attached = [file for entry in conversation.path() for file in entry.files]
    for entry in conversation.path():
        blocks += [
            f"## {names[entry.role]}",
            *(f"- `{file.name}` {labels.starts(file)}".strip() for file in entry.files),
        ]
        text = entry.text
        if entry.scan:  # its headings go two levels down, under the message's
            text = re.sub("(?m)^#", "###", scan_as(".md", entry.scan, timelines[entry.id], t).strip())
        blocks += [_folded(t("Thinking"), entry.reasoning), text]
        blocks += _seen_at(entry, attached, labels)
        for file, cues in details.transcripts(entry, attached):
            lines = "".join(f"{labels.clock_at(file, cue.start)} {as_text([cue])}".lstrip() for cue in cues)
            blocks.append(_folded(f"{t('What is said')} · {file.name}", lines[:-1]))
        blocks += [_folded(t("What was run"), details.run_as_text(entry.reply.run))] if entry.reply else []
        ending = labels.ending(entry.reply) if entry.reply else ""
        blocks += [f"> {t(note)}" for note in (ending, *entry.notes, entry.error) if note]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _seen_at(entry: Entry, attached: list[File], labels: Labels) -> list[str]:
    """The first and the last frame of each video whose time of day is known."""
    return [
        f"{labels.t('What the model saw')} · `{file.name}`: "
        + " – ".join(f"{format_time(at)} [{labels.clock_at(file, at)}]" for at in (strip.times[0], strip.times[-1]))
        for strip, file in details.strips(entry, attached)
        if file.clock
    ]


def _folded(heading: str, text: str) -> str:
    """Folds a text, in a fence that is longer than any in it, so that nothing in it can close the fold."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return text and f"<details><summary>{escape(heading)}</summary>\n\n{fence}text\n{text}\n{fence}\n\n</details>"
