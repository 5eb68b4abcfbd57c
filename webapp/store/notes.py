"""Notes and errors as they are stored: with their templates, so that they follow the browser's language."""

from collections.abc import Iterable
from typing import Annotated, Any

from pydantic import PlainSerializer, PlainValidator

from models.notes import Note, Text, from_json

# Earlier releases stored no code and no level. These are their routine notes, by how their templates began.
ROUTINE_WITHOUT_A_CODE = {
    "Sampled {count} frames": "frames_sampled",
    "The frames of '{name}' were chosen by the question": "frames_by_question",
    "Time of day:": "clock",
    "The range {typed} was read as times of day": "range_as_clock",
    "The model was shown one frame of": "one_frame",
    "The model was shown only the part": "cropped",
    "The model was shown page": "pages_shown",
    "The words of '{name}' come from": "subtitles",
    "The words of '{name}' were transcribed by": "transcribed",
    "Going by the model's name": "boxes_convention",
}


def read_text(stored: dict[str, Any] | str) -> Text:
    if isinstance(stored, dict):
        return from_json(stored)
    return stored if isinstance(stored, Text) else Text(stored)


def read_notes(stored: Iterable[dict[str, Any] | str]) -> list[Note]:
    notes: list[Note] = []
    for text in map(read_text, stored):
        if isinstance(text, Note):
            notes.append(text)
        elif text.template.startswith("No more fit at a readable size"):  # it follows the list of the pages shown
            notes[-1:] = [Note(shown, shown.code, "missed") for shown in notes[-1:]]
            notes.append(Note(text, "pages_left_out", "missed"))
        else:
            codes = [code for start, code in ROUTINE_WITHOUT_A_CODE.items() if text.template.startswith(start)]
            notes.append(Note(text, codes[0], "routine") if codes else Note.of(text))
    return notes


def write_notes(notes: Iterable[str]) -> list[dict[str, Any]]:
    return [Note.of(note).to_json() for note in notes]


StoredText = Annotated[Text, PlainValidator(read_text), PlainSerializer(Text.to_json)]
StoredNotes = Annotated[list[Note], PlainValidator(read_notes), PlainSerializer(write_notes)]
