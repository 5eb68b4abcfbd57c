"""Which of an entry's columns hold its files, its question, its options and its answer, and which only look so."""

import functools
import os
import re
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from PIL import Image

from ...errors import UserError
from ...media.kinds import PICTURE_ENDINGS, VIDEO_ENDINGS
from ...notes import Text, listed, option_name, two_sentences
from ..sources import is_data
from .choices import ANY_LETTER, parsed_list
from .keys import CANNOT_BE_HONOURED, OPTIONS, canonical

Named = Mapping[str, tuple[str, ...]]  # the columns that --column gives for each role
MEDIA_KEYS = ("file", "files", "image", "images", "video", "videos")
PATH_KEYS = ("image_path", "image_paths", "video_path", "video_paths")
NUMBERED_PICTURE = re.compile(r"image_?(\d+)")
# The keys of each form of question, in the order in which they are tried. An entry is in the first whose first it has.
FORMS: tuple[tuple[str, ...], ...] = (
    ("body", "url", "method"),
    ("messages",),
    ("conversations",),
    ("conversation",),
    ("prompt",),
    ("query", "response", "history"),
    ("instruction", "input", "output", "history"),
)
BARE_QUESTIONS = ("question", "problem", "text")  # a benchmark's, to which the batch's prompt is added
ANSWERS = ("expected", "answer", "answers", "solution")
QUESTION_KEYS = frozenset({*MEDIA_KEYS, *PATH_KEYS, *(form[0] for form in FORMS), "question", "problem"})

LOOKS_LIKE = {
    "file": re.compile(
        r"(\w+_)?(image|img|picture|pic|photo|figure|video|vid|clip|frame|file|pdf|doc|document|media)s?"
        r"(_?(?P<id>ids?|idx|uid|key)|_?(name|path|url|uri|file|filename|dir|list|b64|base64|bytes|data)s?|_?\d+)?"
        r"|(\w+_)?paths?|youtube_?id"
    ),
    "options": re.compile(
        r"((\w+_)?(option|choice|candidate|alternative|distractor)s|option|(option|choice|opt?|ans|answer)_?[a-j\d]|a\d)"
        r"(_?list)?|选项"
    ),
    "expected": re.compile(
        r"((\w+_)?(answers?|ans|gt|gold|truth|groundtruth)|(correct|gold|gt|expected|ground_truth)(_\w+)?"
        r"|labels?|targets?|references?|response|output|completion)(_?(key|idx|index|id|letter|text|label))?|答案"
    ),
}
FILE_NAME = re.compile(rf".*({'|'.join(map(re.escape, sorted(PICTURE_ENDINGS | VIDEO_ENDINGS)))}|\.pdf)", re.IGNORECASE)
LONGEST_NAME = 255


class UnusedColumnError(UserError):
    """It stops the whole batch, since every answer would be worthless."""


@dataclass(frozen=True)
class Columns:
    """Each field has the entry's own keys."""

    file: list[str]
    form: dict[str, str]  # by their names in FORMS
    question: list[str]
    hint: list[str]
    options: list[str]
    expected: list[str]

    @classmethod
    def of(cls, entry: Mapping[str, Any], named: Named, has_prompt: bool) -> "Columns":
        """A role that is `named` has only those columns, and they have no other role."""
        given = {
            role: [key for name in names for key in keys_called(name, entry)] for role, names in named.items() if names
        }
        taken = {key for keys in given.values() for key in keys}
        free = {canonical(key): key for key in entry if key not in taken}

        def first(names: Iterable[str]) -> list[str]:
            return [free[name] for name in names if name in free and not is_blank(entry[free[name]])][:1]

        form = next((form for form in FORMS if form[0] in free and "prompt" not in given), ())
        is_caption = "finish_reason" in free or (has_prompt and "question_id" not in free)  # LLaVA's has that key
        question = [] if form else given.get("prompt", first(BARE_QUESTIONS[: -1 if is_caption else None]))
        has_letters = {"A", "B"} <= entry.keys() or (question and {"a", "b", "c"} <= entry.keys())
        letters = [free[name] for name in sorted(free) if name.upper() in ANY_LETTER] if has_letters else []
        options = given.get("options", first(("options", "choices")) or letters)
        return cls(
            file=given["file"] if "file" in given else _files(entry, free),
            form={name: free[name] for name in form if name in free},
            question=question,
            hint=first(["hint"]) if question or options else [],
            options=options,
            expected=given.get("expected", [free["expected"]] if "expected" in free else first(ANSWERS)),
        )

    @property
    def used(self) -> set[str]:
        return {*self.file, *self.form.values(), *self.question, *self.hint, *self.options, *self.expected}


def keys_called(name: str, entry: Mapping[str, Any]) -> list[str]:
    """A name that is no column as it is written may differ in case, or be several with commas between them."""
    if name in entry:
        return [name]
    return [key for one in name.split(",") for key in entry if canonical(key) == canonical(one)]


def _files(entry: Mapping[str, Any], free: Mapping[str, str]) -> list[str]:
    numbers = {int(found[1]): key for name, key in free.items() if (found := NUMBERED_PICTURE.fullmatch(name))}
    numbered = [key for _, key in sorted(numbers.items())]
    if usual := [free[name] for name in MEDIA_KEYS if name in free]:
        return usual
    embedded = [key for name, key in free.items() if is_embedded(entry[key]) and name not in CANNOT_BE_HONOURED]
    return embedded or [free[name] for name in PATH_KEYS if name in free] or numbered


def is_embedded(value: Any) -> bool:
    """Whether a cell holds a file's content: a Pillow image, bytes, or Hugging Face's dict of them."""
    if isinstance(value, list | tuple):
        return bool(value) and is_embedded(value[0])
    return isinstance(value.get("bytes") if isinstance(value, Mapping) else value, Image.Image | bytes)


def is_blank(value: Any) -> bool:
    """Published tables have "nan" where pandas had nothing, and "?" for an answer that is held back."""
    if isinstance(value, str):
        return value.strip() in ("", "nan", "?", "[]")
    return isinstance(value, list | tuple | Mapping) and not value


def check_nothing_is_missed(
    rest: Mapping[str, Any], lacking: Container[str], named: Named, file_columns: list[str], files: list[str]
) -> None:
    """Refuses columns that are only carried along, and look like a role that the item is `lacking`, or a further file.

    `files` has the name of each of the item's files, or "" for one that is embedded.
    """
    rest = {key: value for key, value in rest.items() if not is_blank(value) and canonical(key) not in OPTIONS}
    for role in (role for role in LOOKS_LIKE if role not in named):
        found = [key for key, value in rest.items() if role in lacking and _looks_like(role, key, value)]
        if role == "file":
            found += [key for key, value in rest.items() if key not in found and _is_another_file(value, files)]
        if role == "options" and role in lacking and {"a", "b", "c"} <= rest.keys():
            found += [key for key in rest if key.upper() in ANY_LETTER]
        if found:
            raise UnusedColumnError(_say_unused(role, found, file_columns))


def _looks_like(role: str, key: str, value: Any) -> bool:
    if not (found := _by_name(role, key)) or role == "expected":
        return bool(found)
    if isinstance(value, int | float):  # `frames` and `num_choices` are counts, and `image_id` is a name
        return bool(found.groupdict().get("id"))
    is_prose = isinstance(value, str) and not is_data(value) and (len(value) > LONGEST_NAME or "\n" in value)
    return role == "options" or not is_prose


@functools.lru_cache(1024)
def _by_name(role: str, key: str) -> re.Match[str] | None:
    return LOOKS_LIKE[role].fullmatch(canonical(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", key)))


def _is_another_file(value: Any, files: list[str]) -> bool:
    """A name beside an embedded file, or a file's address beside its path, is taken to be that same file."""
    value = parsed_list(value)
    if isinstance(value, list | tuple):
        return bool(value) and _is_another_file(value[0], files)
    if is_embedded(value) or (isinstance(value, str) and is_data(value)):
        return True
    if not isinstance(value, str) or len(value) > LONGEST_NAME or not FILE_NAME.fullmatch(value):
        return False
    is_same = "" in files or "://" in value or os.path.basename(value) in map(os.path.basename, files)
    return not (files and is_same)


def _say_unused(role: str, keys: list[str], files_in_use: list[str]) -> Text:
    def flag(columns: list[str]) -> Text:
        return option_name("column", f"{role}={','.join(columns)}")

    are_one_list = role == "options" and all(re.search(r"[_\W\d][a-j]?$|^(op)?.$|[a-z][A-J]$", key) for key in keys)
    kept = files_in_use if role == "file" else []
    said = Text(
        "The list has what looks like {what} in {columns}, which would not be used. To use it, give {flags}. To go "
        "without, give {without}.",
        what={"file": "a file", "options": "the options", "expected": "the answer"}[role],
        columns=", ".join(f"'{key}'" for key in keys),
        flags=flag(keys) if are_one_list else listed((flag([*kept, key]) for key in keys), " or "),
        without=flag([]),
    )
    return two_sentences(said, Text("{@media_root} names the files' folder.")) if role == "file" else said
