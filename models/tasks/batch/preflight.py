"""What a batch settles, checks and shows once it has read all its items, and before it asks any."""

import os

from ...conversation import Message, Request
from ...errors import UserError
from ...notes import Note, Text
from .forms import NO_OBJECTS, Survey
from .inputs import Inputs
from .store import Store

NO_QUESTION = Text("A batch needs a question for its files. Give one with {@prompt}.")
LONGEST_SHOWN = 2000  # characters of one text in the preview


def check_askable(store: Store, inputs: Inputs) -> None:
    """An item's mistake costs its row. One that shows the whole list to be misread stops the batch."""
    if not store.count():
        if inputs.empty_lists:
            raise UserError("The list '{name}' is empty, so there is nothing to ask.", name=inputs.empty_lists[0])
        raise UserError("No picture, video or PDF was found. Hidden files and the output itself are passed over.")
    if inputs.survey.unfilled and not inputs.survey.has_files:
        raise UserError(inputs.survey.unfilled)
    first = store.item(1)
    is_unread = first.error in (NO_QUESTION, NO_OBJECTS) or not (first.content and first.files)
    if is_unread and all(item.error for _, item in store.items()):
        raise UserError(first.error)


def check_files(store: Store) -> None:
    """Stops a batch none of whose files are there, since they are then sought in the wrong place."""
    missing = None
    for _, item in store.items():
        if any(os.path.exists(file.path) for file in item.files):
            return
        missing = missing or next(iter(item.files), None)
    if missing:
        raise UserError(
            "None of the list's files is there, such as '{name}'. Give their folder with {@media_root}, and their "
            "column with {@column:file=COLUMN}.",
            name=missing.path,
        )


def settle_answers(store: Store, survey: Survey) -> list[Note]:
    """Reads a list's answers in the way that suits the most of them.

    By itself, "2" may be an option's text, its index from 0 or its place from 1.
    """
    unmatched = 0
    are_places = False
    for place, item in store.items() if survey.has_choices else ():
        if not item.answer_kind:
            continue
        if not item.readings:
            unmatched += 1
            continue
        way = max(item.readings, key=lambda way: survey.readings[item.answer_kind, way])
        are_places |= way == "place"
        if item.labels["expected"] != item.readings[way]:
            item.labels["expected"] = item.readings[way]
            store.replace_item(place, item)
    notes = []
    if are_places:
        notes.append(Note("The list's answers were read as counting the options from 1.", "answers_from_one"))
    if unmatched:
        text = "Items whose answer is none of their options are not graded: {count:,}."
        notes.append(Note(text, "answers_unmatched", count=unmatched))
    return notes


def preview(store: Store, template: Request, survey: Survey) -> str:
    item = next((item for _, item in store.items() if not item.error), None)
    if not item or not survey.columns:
        return ""
    messages = item.messages or (Message("user", (*item.files, item.prompt or template.messages[0].text)),)
    if (system := item.options.get("system", template.generation.system)) and messages[0].role != "system":
        messages = (Message("system", (str(system),)), *messages)
    names = dict(zip(item.files, item.names, strict=True))
    lines = ["The first item will send:"]
    for message in messages:
        parts = [part[:LONGEST_SHOWN] if isinstance(part, str) else f"[{names[part]}]\n" for part in message.parts]
        lines.append(f"  {message.role}: " + "".join(parts).strip().replace("\n", "\n    "))
    if "expected" in item.labels:
        lines.append(f"It expects: {str(item.labels['expected'])[:LONGEST_SHOWN]}")
    else:
        lines.append("It expects no answer, so it is not graded.")
    if carried := [name for name, is_used in survey.columns.items() if not is_used]:
        lines.append(f"Columns that are only carried along: {', '.join(carried)[:LONGEST_SHOWN]}")
    return "\n".join(lines)
