"""Finds coordinates in an answer, in each of the forms that Qwen's models write. What they count is not known here."""

import contextlib
import html
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

NUMBER = r"-?\d{1,6}(?:\.\d{1,20})?"
PAIR = rf"\( ?{NUMBER} ?, ?{NUMBER} ?\)"
STRING = r""""(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'"""
LONGEST_LABEL = 200

TAGGED = re.compile(
    r"(?:<\|object_ref_start\|>|<ref>)(?P<label>.{0,400}?)(?:<\|object_ref_end\|>|</ref>)"
    r"|<\|?(?P<shape>box|quad)(?:_start\|)?>(?P<numbers>[-\d\s.,()\[\]]*[)\]]|[-\d\s.,]+(?=<))",
    re.DOTALL,
)
JSON_PIECE = re.compile(
    rf"""[{{}}]|(?<!\w)(?P<key>\w{{1,32}})["']?\s{{0,20}}[:=]\s{{0,20}}"""
    rf"""(?P<value>["']?[\[(][-\d\s.,()\[\]"']*[)\]]|{STRING}|{NUMBER})"""
)
JSON_SHAPES = {"bbox_2d": 4, "bbox2d": 4, "bbox": 4, "bounding_box": 4, "point_2d": 2}  # how many numbers make one
JSON_LABELS = ("label", "text_content", "text", "name", "category", "object", "description")
JSON_PICTURES = ("image", "picture", "image_id", "picture_id")
XML = re.compile(r"<points?\s(?P<attributes>[^<>]*)>(?P<label>[^<>]*(?=</))?")
XML_ATTRIBUTE = re.compile(rf"(?<!\w)(\w+)\s*=\s*({STRING}|{NUMBER})")
BARE = re.compile(rf"{PAIR}(?: ?, ?{PAIR})+|\[ ?{NUMBER}(?: ?, ?{NUMBER}){{3}} ?\]")
SPEAKS_OF_BOXES = re.compile(r"bounding[ -]box|bbox|with grounding|(边界|检测|包围|定位)框|框出", re.IGNORECASE)
CLAUSE_END = re.compile(r"\n|[.,;:!?] |[。，；：！？、]")
SMALLEST_BARE = 20  # numbers that all stay below this are more likely from geometry than a speck in the corner


@dataclass(frozen=True)
class Mark:
    """Two numbers are a point, four a box's opposite corners, and eight a quadrilateral's corners."""

    position: int  # in the text
    label: str
    numbers: tuple[float, ...]
    time: float | None = None
    picture: int | None = None  # from 1, where the model numbers it


def find_marks(text: str, question: str) -> list[Mark]:
    """Finds the marks in the order of the text. Bare numbers count only where none has a tag or a key."""
    marks = sorted([*_tagged(text), *_json(text), *_xml(text)], key=lambda mark: mark.position)
    return [replace(mark, label=mark.label.strip()[:LONGEST_LABEL]) for mark in marks or _bare(text, question)]


def _numbers(text: str) -> tuple[float, ...]:
    return tuple(map(float, re.findall(NUMBER, text)))


def _in_groups(numbers: tuple[float, ...], size: int) -> list[tuple[float, ...]]:
    return [] if len(numbers) % size else [numbers[at : at + size] for at in range(0, len(numbers), size)]


def _unquoted(value: str) -> str:
    if not value.startswith(("'", '"')):
        return value
    with contextlib.suppress(ValueError):
        return str(json.loads(value, strict=False)).encode(errors="replace").decode()
    return value[1:-1].replace("\\'", "'")


def _tagged(text: str) -> Iterator[Mark]:
    """Qwen2-VL: a phrase, and then any number of boxes or quadrilaterals."""
    label = ""
    for found in TAGGED.finditer(text):
        if found["label"] is not None:
            label = found["label"]
            continue
        numbers = _numbers(found["numbers"])
        is_point = len(numbers) == 2 and text.startswith("<", found.end())  # else the answer was cut off
        for group in _in_groups(numbers, 8 if found["shape"] == "quad" else 2 if is_point else 4):
            yield Mark(found.start(), label, group)


@dataclass
class _Object:
    parent: "_Object | None"
    values: dict[str, str] = field(default_factory=dict)

    def get(self, keys: tuple[str, ...]) -> str:
        """Gives the value of the first key that this object has, or else that of the object which holds it."""
        scopes = (self.values, self.parent.values if self.parent else {})
        return next((_unquoted(values[key]) for values in scopes for key in keys if key in values), "")


def _json(text: str) -> Iterator[Mark]:
    """Read key by key, so that a list that is cut off, or has the wrong quotes or commas, gives what it holds."""
    current = _Object(None)
    shapes: list[tuple[re.Match[str], _Object]] = []
    for found in JSON_PIECE.finditer(text):
        if found[0] == "{":
            current = _Object(current)
        elif found[0] == "}":
            current = current.parent or _Object(None)
        else:
            if (key := found["key"].lower()) in current.values:  # the braces between two objects are missing
                current = _Object(current.parent)
            current.values[key] = found["value"]
            if key in JSON_SHAPES:
                shapes.append((found, current))
    for found, holder in shapes:
        time = next(iter(_numbers(holder.get(("time", "timestamp")))), None)
        picture = next(map(int, _numbers(holder.get(JSON_PICTURES))), None)
        for group in _in_groups(_numbers(found["value"]), JSON_SHAPES[found["key"].lower()]):
            yield Mark(found.start(), holder.get(JSON_LABELS), group, time, picture)


def _xml(text: str) -> Iterator[Mark]:
    """Qwen2.5-VL: <points x1="10" y1="20" x2="30" y2="40" alt="cats">cats</points>."""
    for found in XML.finditer(text):
        values = {name: value.strip("\"'") for name, value in XML_ATTRIBUTE.findall(found["attributes"])}
        label = html.unescape(found["label"] or values.get("alt", ""))
        for name, x in values.items():
            if re.fullmatch(r"x\d*", name) and len(point := _numbers(f"{x} {values.get('y' + name[1:])}")) == 2:
                yield Mark(found.start(), label, point)


def _bare(text: str, question: str) -> Iterator[Mark]:
    """Qwen2-VL's form once a server has removed the tags: `the cat(10,20),(300,400)`, with no space anywhere.

    Other groups of four numbers count only where the answer calls them a box, or is nothing but the box asked for.
    """
    label, end = "", 0
    for found in BARE.finditer(text):
        before, numbers = text[end : found.start()], _numbers(found[0])
        follows_box, end = bool(end) and not before.strip(" ,"), found.end()
        is_called_box = bool(SPEAKS_OF_BOXES.search(before.rstrip().rpartition("\n")[2]))
        is_only_answer = text.strip(" \n.`") == found[0] and bool(SPEAKS_OF_BOXES.search(question))
        is_qwens = found[0][0] == "(" and " " not in found[0] and not before.endswith((" ", "=", "[", "{", "(", "$"))
        is_qwens = is_qwens and "." not in found[0] and min(numbers) >= 0 and max(numbers) >= SMALLEST_BARE
        is_box = len(numbers) == 4 and numbers[0] < numbers[2] and numbers[1] < numbers[3]
        if (is_box and (is_qwens or is_called_box or is_only_answer)) or (is_qwens and len(numbers) == 8):
            if not follows_box:
                label = "" if is_called_box else re.sub(r"^\s*(and |和)", "", CLAUSE_END.split(before)[-1])
            yield Mark(found.start(), label, numbers)
