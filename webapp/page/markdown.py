"""A model's Markdown as HTML. Its own HTML stays text, and it cannot name an image for the browser to fetch."""

import functools
import html
from typing import Any
from xml.etree import ElementTree

import pygments
from latex2mathml.converter import convert_to_element
from markdown_it import MarkdownIt
from mdit_py_plugins.dollarmath import dollarmath_plugin
from mdit_py_plugins.texmath import texmath_plugin
from pygments.formatters import HtmlFormatter
from pygments.lexers import get_lexer_by_name
from pygments.util import ClassNotFound

MATH_ATTRIBUTES = {"display", "mathvariant", "stretchy", "fence", "form", "accent", "columnalign", "linethickness"}


def _highlight(code: str, language: str, _: str) -> str:
    try:
        return str(pygments.highlight(code, get_lexer_by_name(language), HtmlFormatter(nowrap=True)))
    except ClassNotFound:
        return ""  # markdown-it then escapes it


def _math(_: Any, tokens: list[Any], index: int, *__: Any) -> str:
    """As MathML, which browsers draw themselves. The tree is written out here, so that all its text is escaped."""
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


@functools.lru_cache(maxsize=256)
def render(text: str) -> str:
    return str(_parser.render(text))


def code_styles() -> str:
    themes = (("default", ".answer pre"), (("github-dark"), ".dark .answer pre"))
    return "\n".join(line for name, scope in themes for line in HtmlFormatter(style=name).get_token_style_defs(scope))
