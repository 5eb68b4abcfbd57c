"""A model's Markdown as HTML. Its own HTML stays text, and it cannot name an image for the browser to fetch."""

import hashlib
import html
from typing import Any
from xml.etree import ElementTree

import pygments
from latex2mathml.converter import convert_to_element
from markdown_it import MarkdownIt
from markupsafe import Markup
from mdit_py_plugins.dollarmath import dollarmath_plugin
from mdit_py_plugins.texmath import texmath_plugin
from pygments.formatters import HtmlFormatter
from pygments.lexers import get_lexer_by_name
from pygments.util import ClassNotFound

from models.utils.lru import Lru

MATH_ATTRIBUTES = {"display", "mathvariant", "stretchy", "fence", "form", "accent", "columnalign", "linethickness"}
LONGEST_OPEN = 3000  # characters of a block that is still being written
_rendered: Lru[Markup] = Lru(32_000_000)  # characters of HTML, which is some tens of thousands of answers


def _highlight(code: str, language: str, _: str) -> str:
    try:
        return str(pygments.highlight(code, get_lexer_by_name(language), HtmlFormatter(nowrap=True)))
    except ClassNotFound:
        return ""  # markdown-it then escapes it


def _math(_: Any, tokens: list[Any], index: int, *__: Any) -> str:
    """Writes a formula as MathML, which browsers draw. The tree is written out here, so that its text is escaped."""
    token = tokens[index]
    try:
        tree = convert_to_element(token.content, display="inline" if token.type == "math_inline" else "block")
    except Exception:  # half a formula, while it streams in
        return f"<code>{html.escape(token.content)}</code>"
    for node in tree.iter():
        node.text = node.text and html.unescape(node.text)
        node.attrib = {name: value for name, value in node.attrib.items() if name in MATH_ATTRIBUTES}
    return ElementTree.tostring(tree, encoding="unicode", short_empty_elements=False)


def _link(renderer: Any, tokens: list[Any], index: int, *rest: Any) -> str:
    tokens[index].attrs |= {"target": "_blank", "rel": "noopener noreferrer"}
    return str(renderer.renderToken(tokens, index, *rest))


_parser = MarkdownIt("js-default", {"html": False, "breaks": True, "highlight": _highlight}).disable("image")
_parser.use(dollarmath_plugin, allow_labels=False, allow_space=False, allow_digits=False, double_inline=True)
_parser.use(texmath_plugin, delimiters="brackets")
_parser.add_render_rule("link_open", _link)
for _rule in ("math_inline", "math_inline_double", "math_block", "math_block_eqno", "math_single"):
    _parser.add_render_rule(_rule, _math)


def render(text: str) -> Markup:
    key = hashlib.sha256(text.encode(errors="surrogatepass")).digest()
    if (found := _rendered.get(key)) is None:
        _rendered.put(key, found := Markup(_parser.render(text)), len(found) + 200)
    return found


class IncrementalMarkdown:
    """Markdown that is still being written. A finished block is rendered once, so an update costs only its last.

    A block that grows past a bound is cut in two, which shows until the whole answer is rendered at its end.
    """

    def __init__(self) -> None:
        self.settled: list[str] = []  # HTML
        self.tail = ""
        self._open, self._read = "", 0  # the source of the tail, and how many pieces have been read

    def catch_up(self, pieces: list[str]) -> None:
        new = pieces[self._read :]
        self._read += len(new)
        text = "".join(new).replace("\r", "")
        for start in range(0, len(text), LONGEST_OPEN):
            self._open += text[start : start + LONGEST_OPEN]
            self._settle()
        if new:
            self.tail = str(_parser.render(self._open))

    def _settle(self) -> None:
        blocks = [token for token in _parser.parse(self._open) if token.level == 0 and token.map]
        if len(blocks) > 1 and (span := blocks[-1].map):
            self._cut(sum(len(line) + 1 for line in self._open.split("\n")[: span[0]]))
        if len(self._open) > LONGEST_OPEN:
            fence = blocks[-1].markup + blocks[-1].info[:40] + "\n" if blocks and blocks[-1].type == "fence" else ""
            breaks = (self._open.rfind(mark, LONGEST_OPEN // 2) + 1 for mark in ("\n", " "))
            self._cut(next(filter(None, breaks), len(self._open)), reopen=fence)

    def _cut(self, at: int, reopen: str = "") -> None:
        self.settled.append(str(_parser.render(self._open[:at])))
        self._open = reopen + self._open[at:]


def code_styles() -> str:
    themes = (("default", ".answer pre"), (("github-dark"), ".dark .answer pre"))
    return "\n".join(line for name, scope in themes for line in HtmlFormatter(style=name).get_token_style_defs(scope))
