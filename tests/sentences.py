"""Finds the English that the page can show, in the source, with `{}` for each value."""

import ast
import re

from tests.program import ROOT

# These speak only to a terminal, a log or the API.
ELSEWHERE = {"api", "catalogue", "diagnosis", "gate", "history", "schema", "server", "site", "spool"}
FOR_THE_MODEL = {"This clip begins at {} of the video."}


def _form(node):
    if isinstance(node, ast.JoinedStr):
        return "".join(part.value if isinstance(part, ast.Constant) else "{}" for part in node.values)
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else None


def _strings(node):
    """Without docstrings, log lines, and the descriptions of flags."""
    called = ast.unparse(node.func) if isinstance(node, ast.Call) else ""
    if (isinstance(node, ast.Expr) and _form(node.value)) or re.match(r"log\w*\.|option$|warnings\.", called):
        return
    if (form := _form(node)) is not None:
        yield form, False
    if re.fullmatch(r"(.*\.)?t", called) and _form(node.args[0]):
        yield _form(node.args[0]), True
    children = [p.value for p in node.values if not _form(p)] if isinstance(node, ast.JoinedStr) else None
    for child in ast.iter_child_nodes(node) if children is None else children:
        yield from _strings(child)


def shown():
    found = {}
    for path in sorted([*ROOT.glob("models/**/*.py"), *ROOT.glob("webapp/**/*.py")]):
        for text, is_label in _strings(ast.parse(path.read_text())) if path.stem not in ELSEWHERE else ():
            if is_label or (re.search(r"[a-z] [a-z]+ ", text) and text.endswith(".") and "<" not in text):
                found[text.strip()] = path.name
    return {text: file for text, file in found.items() if text not in FOR_THE_MODEL}
