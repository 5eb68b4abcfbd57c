"""Makes an item of a list's entry: in our form, a benchmark's, or that of a trainer such as ms-swift, or of OpenAI."""

import itertools
import json
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from PIL import Image

from ...conversation import Attachment, Message
from ...errors import UserError
from ...notes import Text
from ...protocol.reader import MessageReader, has_even_frames
from ..sources import Sources, is_data
from .bodies import read_body, schema_of, template_options
from .boxes import OBJECT_MARK, fill_objects
from .choices import ANY_LETTER, LETTERS, Choices, parsed_list, read_choices, readings, say_choices
from .columns import MEDIA_KEYS, Columns, UnusedColumnError, check_nothing_is_missed, is_blank, is_embedded, keys_called
from .item import Item, digest
from .keys import OPTIONS, canonical, check_is_no_option
from .marks import MARK, MEANT_MARK, UnfilledMarkError, with_files
from .media_root import MediaRoot
from .results import BatchOptions

THOUGHT = re.compile(r"\A\s*<think>.*?</think>\s*", re.DOTALL)
PAIRS = {"query": "response", "instruction": "output"}  # a question's key, and its answer's
NO_OBJECTS = Text("The messages have <ref-object> or <bbox>, and the item has no 'objects' to put there.")


@dataclass
class Survey:
    """What the entries of a batch's lists have shown so far."""

    columns: dict[str, bool] = field(default_factory=dict)  # each one, and whether any item used it
    readings: Counter[tuple[str, str]] = field(default_factory=Counter)  # by an answer's kind and a way to read it
    unfilled: Text | None = None  # the first error of an item that has a mark and nothing to put there
    has_files: bool = False
    has_choices: bool = False


@dataclass
class ItemReader:
    sources: Sources
    base: Path  # the folder from which paths start, unless there is a `root`
    prompt: str  # the batch's own
    options: BatchOptions
    root: MediaRoot | None
    survey: Survey
    _by_index: dict[str, Attachment] = field(default_factory=dict)
    _names: dict[Path, Path] = field(default_factory=dict)  # of this item's files that the root had under another

    def read(self, entry: Mapping[Any, Any]) -> Item:
        """An entry that cannot be asked becomes an item with an error, which keeps its labels."""
        given = {str(key): _as_python(value) for key, value in entry.items() if not _is_missing(value)}
        columns = Columns.of(given, self.options.named_columns, bool(self.prompt))
        self._names.clear()
        # A benchmark's own columns stay among the row's `input` too, unless they hold a file's content.
        gone = {key for key in columns.file if canonical(key) in MEDIA_KEYS or is_embedded(given[key])}
        gone |= {*columns.form.values(), *(key for key in columns.expected if canonical(key) == "expected")}
        rest = {key: value for key, value in given.items() if key not in gone}
        named = {canonical(key): key for key in rest if key not in columns.used}
        item = Item(folder=str(self.base), group=_group(given, self.options.group_by))
        identifier = rest.pop(named.get("id") or named.get("custom_id", ""), None)
        item.options = {name: rest.pop(key) for name, key in named.items() if name in OPTIONS}
        expected = given[columns.expected[0]] if columns.expected else None
        is_own_answer = bool(columns.expected) and columns.expected[0] in gone
        written = item.options
        try:
            if "response_format" in rest:
                item.options |= schema_of(rest.pop("response_format"))
            last_turn, written = self._fill(item, given, columns)
            if last_turn and (item.boxes or not (is_own_answer or self.options.named_columns.get("expected"))):
                expected = last_turn
                is_own_answer = True
            self._check_rest(item, {key: rest[key] for key in rest if key not in columns.used}, columns, expected)
        except UnusedColumnError:
            raise
        except UserError as error:
            item.error = error.text
            if isinstance(error, UnfilledMarkError):
                self._check_rest(item, {key: rest[key] for key in rest if key not in columns.used}, columns, "")
                self.survey.unfilled = self.survey.unfilled or error.text
        except (ValueError, TypeError, AttributeError, KeyError) as error:
            item.error = UserError("The item is in no form that a batch reads ({cause}).", cause=str(error)[:200]).text
        labels = {"id": identifier, "input": rest or None, "expected": expected if is_own_answer else None}
        item.labels = _as_json({name: value for name, value in labels.items() if value is not None})
        if item.labels or not item.is_plain_question or self.sources.is_kept(item.files[0]):
            item.content = digest(self._described(item), _as_json(written), item.labels, item.error)
        if expected is not None:
            self._expect(item, expected, is_own_answer)
        for key in given:
            is_used = key not in rest or key in columns.used or key in ("objects", "chat_template_kwargs")
            self.survey.columns[key] = self.survey.columns.get(key) or is_used
        return item

    def _fill(self, item: Item, given: dict[str, Any], columns: Columns) -> tuple[str, dict[str, Any]]:
        """Gives the item its files and its question. Returns the assistant's last turn, and the options as written."""
        files = self._files(given, columns)
        self._set_files(item, [file for some in files.values() for file in some])
        form = {name: given[key] for name, key in columns.form.items()}
        item.options |= template_options({"chat_template_kwargs": parsed_list(given.get("chat_template_kwargs"))})
        written = dict(item.options)
        item.choices = _choices(given, columns.options)
        hints = [f"Hint: {given[key]}\n" for key in columns.hint]
        answers = (str(given[key]) for key in columns.expected if given.get("objects"))
        marked_answer = next(filter(OBJECT_MARK.search, answers), "")
        if "body" in form:
            body = read_body(form["body"], form.get("url", "/chat/completions"), self._attach)
            messages = body.messages
            written |= body.written
            item.options |= body.options
            item.request_fields = body.fields
        elif (turns := _turns(form)) is not None:
            messages = MessageReader(self._attach, placeholders=True).read(turns)
        else:
            item.prompt = question = _question(form, given, columns)
            if item.choices or (question and columns.question):
                item.prompt = "".join([*hints, question, self._after(question, item.choices)]).lstrip("\n")
            if not (marked_answer or self._has_marks(item.prompt, files)):
                return "", written
            messages = [Message("user", (item.prompt or self.prompt,))]
        if not item.prompt and item.choices:
            place = max(place for place, message in enumerate(messages) if message.role == "user")
            messages[place] = _between("".join(hints), messages[place], self._after(messages[place].text, item.choices))
        if marked_answer and messages[-1].role != "assistant":
            messages.append(Message("assistant", (marked_answer,)))
        return self._assemble(item, messages, files, given), written

    def _after(self, question: str, choices: Choices) -> str:
        """Gives what follows a benchmark's question: its options, and then the batch's own prompt."""
        return "".join(f"\n{text}" for text in (say_choices(question, choices), self.prompt) if text)

    def _has_marks(self, prompt: str, files: dict[str, list[Attachment]]) -> bool:
        if OBJECT_MARK.search(prompt):
            return True
        if any(files.values()):
            return bool(MARK.search(prompt) and files.keys() - {"file"})
        return "file" not in self.options.named_columns and bool(MEANT_MARK.search(prompt))

    def _assemble(
        self, item: Item, messages: list[Message[Attachment]], files: dict[str, list[Attachment]], given: dict[str, Any]
    ) -> str:
        """Gives the item its messages, with the files in them. Returns the text of a last turn of the assistant's."""
        answer = THOUGHT.sub("", messages.pop().text) if messages and messages[-1].role == "assistant" else ""
        if not any(message.role == "user" for message in messages):
            raise UserError("The item has no message from the user.")
        messages = with_files(messages, files)
        if mark := OBJECT_MARK.search("".join(message.text for message in messages) + answer):
            if given.get("objects"):
                messages, answer, item.boxes = fill_objects(parsed_list(given["objects"]), messages, answer)
            elif mark[0] == "<ref-object>" or "</bbox>" not in mark.string:  # else a prompt asks for that tag
                raise UserError(NO_OBJECTS)
        item.messages = tuple(messages)
        item.prompt = messages[-1].text.strip()
        self._set_files(item, [file for message in messages for file in message.attachments])
        if not item.files and not any(message.text.strip() for message in messages if message.role == "user"):
            raise UserError("The item has no message from the user.")
        return answer if answer.strip() else ""

    def _check_rest(self, item: Item, rest: dict[str, Any], columns: Columns, expected: Any) -> None:
        """Checks the keys that would only be carried along."""
        filled = {"file": item.files, "options": columns.options, "expected": expected is not None or columns.expected}
        names = ["" if self.sources.is_kept(file) else str(file.path) for file in item.files]
        lacking = [role for role, value in filled.items() if not value]
        askable = {key: value for key, value in rest.items() if canonical(key) not in ("audio", "audios")}
        check_nothing_is_missed(askable, lacking, self.options.named_columns, columns.file, names)
        if item.error:
            return
        for key, value in rest.items():
            if key != self.options.group_by:
                check_is_no_option(key, value)
        if "page" in map(canonical, rest) and "pages" not in item.options and item.file.lower().endswith(".pdf"):
            raise UserError("There is no option '{key}'. Did you mean '{meant}'?", key="page", meant="pages")

    def _expect(self, item: Item, answer: Any, is_as_written: bool) -> None:
        """An answer that names an option becomes its letter, once the whole list has shown how to read it."""
        answer = answer if is_as_written else parsed_list(answer)
        if isinstance(answer, list) and len(answer) == 1 and item.choices:
            [answer] = answer
        if not item.choices or isinstance(answer, list):
            item.labels |= _as_json({"expected": answer})
            return
        self.survey.has_choices = True
        item.readings = readings(answer, item.choices)
        shape = "number" if not isinstance(answer, str) else "digits" if answer.strip().isdigit() else "text"
        item.answer_kind = f"{self.base} {shape}"
        self.survey.readings.update((item.answer_kind, way) for way in item.readings)
        if item.readings:
            item.labels["expected"] = next(iter(item.readings.values()))

    def _files(self, given: dict[str, Any], columns: Columns) -> dict[str, list[Attachment]]:
        files: dict[str, list[Attachment]] = {}
        for key in columns.file:
            name = canonical(key)
            kind = name if name in MEDIA_KEYS else "images" if is_embedded(given[key]) else "files"
            wants_picture = bool(re.search("image|img|pic|photo", name))
            sources = _listed(name, parsed_list(given[key]))
            files.setdefault(kind, []).extend(self._attach(one, wants_picture=wants_picture) for one in sources)
            if name == "image" and isinstance(cell := given[key], str) and "index" in given and files[kind]:
                # VLMEvalKit's tables hold a picture once, and later rows give the index of the row that has it.
                if is_data(cell):
                    self._by_index[str(given["index"])] = files[kind][0]
                elif cell in self._by_index:
                    files[kind] = [self._by_index[cell]]
        return files

    def _attach(self, source: object, name: str = "", wants_picture: bool = False) -> Attachment:
        if isinstance(source, int):
            source = str(source)
        file = self.sources.attach(source, name, self.root.folder if self.root else self.base)
        if not self.root or file.frames or self.sources.is_kept(file):
            return file
        found = self.root.find(file.path, wants_picture)
        self._names[found] = file.path
        return file if found == file.path else self.sources.attach(found)

    def _set_files(self, item: Item, files: list[Attachment]) -> None:
        self.survey.has_files |= bool(files)
        item.files = tuple(files)
        item.names = tuple(file.name if self.sources.is_kept(file) else str(file.path) for file in files)

    def _described(self, item: Item) -> object:
        """A file stands here as the list names it, so that its row stays when the file is deleted to make room."""

        def file(one: Attachment) -> object:
            paths = [frame.path for frame in one.frames] or [self._names.get(one.path, one.path)]
            sampling = replace(one.sampling, fps=one.frame_rate) if one.frames else one.sampling
            chosen = [{name: v for name, v in vars(part).items() if v} for part in (one.selection, sampling)]
            if not has_even_frames(one):
                chosen.append({"times": [frame.time for frame in one.frames]})
            return [path.name if self.sources.is_kept(one) else str(path) for path in paths], chosen

        turns = [(one.role, [p if isinstance(p, str) else file(p) for p in one.parts]) for one in item.messages]
        return turns or [item.prompt, *map(file, item.files)]


def _turns(form: dict[str, Any]) -> Any:
    """Gives the item's messages in OpenAI's form, or None where the item has at most a prompt."""
    if "messages" in form or "conversations" in form:
        return form.get("messages", form.get("conversations"))
    if "conversation" in form:
        return _from_pairs([(pair["human"], pair.get("assistant")) for pair in form["conversation"]])
    if question := next((name for name in PAIRS if name in form), ""):
        asked = "\n".join(filter(None, [form[question], form.get("input")]))
        return _from_pairs([*form.get("history", ()), (asked, form.get(PAIRS[question]))])
    return form["prompt"] if isinstance(form.get("prompt"), list) else None


def _between(before: str, message: Message[Attachment], after: str) -> Message[Attachment]:
    """Texts that meet become one part, since a backend may put a line break between two."""
    runs = itertools.groupby((before, *message.parts, after), key=lambda part: isinstance(part, str))
    parts = [part for is_text, run in runs for part in (["".join(map(str, run))] if is_text else run)]
    return replace(message, parts=tuple(filter(None, parts)))


def _from_pairs(pairs: list[Any]) -> list[dict[str, Any]]:
    turns = (
        {"role": role, "content": text}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    )
    return [turn for turn in turns if turn["content"] is not None]


def _question(form: dict[str, Any], given: dict[str, Any], columns: Columns) -> str:
    texts = [form["prompt"]] if "prompt" in form else [given[key] for key in columns.question]
    if not all(isinstance(text, str) for text in texts):
        raise UserError("'{key}' must be text.", key=(columns.question or ["prompt"])[0])
    question = "\n".join(texts)
    return question if question.strip() else ""


def _choices(given: dict[str, Any], keys: list[str]) -> Choices:
    if len(keys) == 1:
        return {} if is_blank(given[keys[0]]) else read_choices(given[keys[0]])
    letters = "".join(keys).upper() if all(key.upper() in ANY_LETTER for key in keys) else LETTERS
    pairs = zip(letters, (str(given[key]).strip() for key in keys), strict=False)
    return {letter: text for letter, text in pairs if text not in ("", "nan")}


def _group(given: dict[str, Any], column: str) -> str | None:
    """`metadata.topic` reaches into a column of objects."""
    if not column:
        return None
    outer, _, inner = column.partition(".")
    values = [given[key] for key in keys_called(column, given)]
    if not values and isinstance(holder := parsed_list(given.get(outer)), Mapping) and inner in holder:
        values = [holder[inner]]
    texts = [one if isinstance(one, str) else json.dumps(one, ensure_ascii=False, default=str) for one in values]
    return ", ".join(texts) if texts else None


def _is_missing(value: object) -> bool:
    """A table has None or NaN where an entry lacks a key."""
    return value is None or (isinstance(value, float) and value != value)


def _as_python(value: Any) -> Any:
    """A data frame holds a list as an array."""
    return value.tolist() if hasattr(value, "tolist") else value


def _listed(name: str, value: Any) -> list[Any]:
    """A list under `video` is its frames if they are pictures, as Qwen has it."""
    if not isinstance(value, list | tuple):
        return [] if isinstance(value, str) and not value else [value]
    are_frames = name == "video" and value and all(re.search(r"(?i)\.(jpe?g|png)$", str(one)) for one in value)
    return [value] if are_frames else list(value)


def _as_json(value: dict[str, Any]) -> dict[str, Any]:
    """What JSON cannot hold, such as a date or a picture, is given in words."""

    def convert(one: Any) -> Any:
        if isinstance(one, Image.Image):
            return f"a picture of {one.width}x{one.height}"
        if isinstance(one, bytes):
            return f"{len(one):,} bytes"
        return one.tolist() if hasattr(one, "tolist") else str(one)

    return dict(json.loads(json.dumps(value, default=convert))) if value else {}
