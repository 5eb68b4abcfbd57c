"""What a batch's row holds besides the reply, and what can be told from one."""

from collections import Counter

from ...media.fit.documents import PAGES_LEFT_OUT
from ...utils.pages import format_pages
from .formats import Row
from .grading import is_correct
from .item import Item, plain_key


def recorded(row: Row) -> Row:
    """A row's fingerprint. It is empty where the row has none, or a spreadsheet has spoilt it."""
    return found if isinstance(found := row.get("fingerprint"), dict) else {}


def key_of(row: Row) -> str:
    return str(recorded(row).get("item") or plain_key(row.get("file", ""), str(row.get("prompt", ""))))


def is_answer(row: Row) -> bool:
    return bool(row.get("finish_reason") and not row.get("error"))


def is_cut_off(row: Row) -> bool:
    return row["finish_reason"] == "length" and "The request reached its time limit" in str(row.get("notes"))


def opening(item: Item) -> Row:
    row: Row = {"file": item.file} | ({"files": list(item.names)} if len(item.names) > 1 else {})
    return row | item.labels | ({"prompt": item.prompt} if item.prompt else {})


def identity(item: Item) -> Row:
    """The item's part of its row's fingerprint."""
    return {name: value for name, value in {"item": item.content, "list": item.origin}.items() if value}


def verdicts(item: Item, row: Row) -> Row:
    """For a row with an answer: whether it is correct, and whether it is from only some of the pages."""
    found: Row = {"correct": is_correct(row["text"], item.labels["expected"])} if "expected" in item.labels else {}
    if PAGES_LEFT_OUT in str(row.get("notes")):
        pages = sorted({shown["page"] for shown in row["media"] if shown.get("page")})
        found |= {"partial": True, "pages_read": format_pages(pages)}
    return found


def tally(counts: Counter[str], row: Row) -> None:
    """A row that has failed is neither right nor wrong."""
    counts["partial"] += bool(row.get("partial"))
    counts["graded"] += "correct" in row
    counts["correct"] += bool(row.get("correct"))
    counts["ungraded"] += "expected" in row and "correct" not in row
