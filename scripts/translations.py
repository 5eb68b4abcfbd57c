"""Collects the templates of the page's labels, notes and errors into webapp/http/locale/zh.po: `make locale`.

Translations are kept, a new template gets an empty one, and one that is no longer used is kept as obsolete,
since a stored note may still have it.
"""

import ast
import io
import re
from collections.abc import Iterator
from pathlib import Path

import jinja2
from babel.messages.catalog import Catalog
from babel.messages.pofile import read_po, write_po

ROOT = Path(__file__).resolve().parent.parent
CATALOGUE = ROOT / "webapp/http/locale/zh.po"
IN_THE_PAGE = ("chat/*", "media/*", "page/*", "scans/*", "store/*", "auth/access", "http/bodies", "http/language")
SOURCES = ("models/**/*.py", *(f"webapp/{name}.py" for name in IN_THE_PAGE))
FOR_PROGRAMS = {f"webapp/media/{name}.py" for name in ("sources", "spool", "stored_files")}  # the APIs are in English
NEVER_IN_THE_PAGE = "models/tasks/batch/"
TEMPLATES = ("webapp/page/templates/*.html", "models/tasks/scan/templates/*.html")
HEADER = b'msgid ""\nmsgstr "Language: zh_Hans\\nContent-Type: text/plain; charset=utf-8\\n"\n\n'
TAKES_A_TEMPLATE = re.compile(r"Text|Note|(User|CardMask|Unreadable|Gone|OtherQuestion|Store)Error|(.*\.)?t")


def sources() -> list[str]:
    found = {path.relative_to(ROOT).as_posix() for pattern in SOURCES for path in ROOT.glob(pattern)}
    return sorted(path for path in found - FOR_PROGRAMS if not path.startswith(NEVER_IN_THE_PAGE))


def first_arguments() -> Iterator[tuple[str, ast.expr]]:
    """Of every call that takes a template, with its file. Babel's own extractor misses calls in f-strings."""
    for path in sources():
        for node in ast.walk(ast.parse((ROOT / path).read_bytes())):
            if isinstance(node, ast.Call) and node.args and TAKES_A_TEMPLATE.fullmatch(ast.unparse(node.func)):
                yield path, node.args[0]
    for template in sorted(path for pattern in TEMPLATES for path in ROOT.glob(pattern)):
        for call in jinja2.Environment().parse(template.read_text()).find_all(jinja2.nodes.Call):
            if getattr(call.node, "name", "") == "t" and isinstance(text := call.args[0], jinja2.nodes.Const):
                yield template.relative_to(ROOT).as_posix(), ast.Constant(text.value, lineno=call.lineno)


def updated() -> bytes:
    with CATALOGUE.open("rb") as file:
        old = read_po(file)
    new = Catalog()
    for _, argument in sorted(first_arguments(), key=lambda found: (found[0], found[1].lineno)):
        if isinstance(argument, ast.Constant) and isinstance(template := argument.value, str):
            known = old.get(template) or old.obsolete.get(template)
            new.add(template, known.string if known else "")
    new.obsolete = {str(one.id): one for one in [*old.obsolete.values(), *old] if one.id and one.id not in new}
    write_po(written := io.BytesIO(), new, width=120, omit_header=True)
    return HEADER + written.getvalue()


if __name__ == "__main__":
    CATALOGUE.write_bytes(updated())
