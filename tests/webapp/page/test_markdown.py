"""What a model writes is drawn as Markdown, and can neither run nor fetch anything."""

import re
from html.parser import HTMLParser

import pytest

from webapp.page import markdown
from webapp.page.markdown import render


def elements(text):
    found, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: found.append((tag, dict(attributes)))
    parser.feed(render(text))
    return found


@pytest.mark.parametrize(
    ("text", "tag"),
    [
        ("**bold**", "strong"),
        ("| a |\n|---|\n| b |", "table"),
        ("```python\ndef f(): pass\n```", "span"),
        (r"$\frac{1}{2}$", "mfrac"),
        (r"\(x^2\)", "msup"),
        ("$$\n\\sqrt{x}\n$$", "msqrt"),
    ],
)
def test_markdown_code_and_maths_are_drawn(text, tag):
    assert tag in dict(elements(text))


def grown(text, step=7):
    growing, pieces = markdown.IncrementalMarkdown(), []
    for start in range(0, len(text), step):
        pieces.append(text[start : start + step])
        growing.catch_up(pieces)
    return "".join(growing.settled) + growing.tail


def test_an_answer_that_is_being_written_is_drawn_as_the_whole_would_be():
    text = "# Title\n\nOne **two**\nthree.\n\n- a\n- b\n\n```python\nx = 1\n\ny = 2\n```\n\n| a |\n|---|\n| b |\n\nEnd."
    assert grown(text) == render(text)


@pytest.mark.parametrize(
    "text",
    ["A paragraph.\n\n" * 2000, "word " * 6000, "汉" * 30_000, "- item\n" * 2000, "```\n" + "<b>code\n" * 4000],
    ids=range(5),
)
def test_an_update_renders_no_more_however_long_the_answer_is(text, monkeypatch):
    lengths, parse = [], markdown._parser.parse
    monkeypatch.setattr(
        markdown._parser, "parse", lambda source, *rest: lengths.append(len(source)) or parse(source, *rest)
    )
    html = grown(text, step=500)
    assert max(lengths) <= markdown.LONGEST_OPEN + 500 < len(text) / 3
    assert re.sub(r"<.*?>|\s", "", html) == re.sub(r"<.*?>|\s", "", render(text)) and ("<p>" in html) == (
        "<p>" in render(text)
    )


def test_prices_are_not_maths():
    assert render("It costs $5, or $10 for two.") == "<p>It costs $5, or $10 for two.</p>\n"


@pytest.mark.parametrize(
    "text",
    [
        '<img src="http://pictures.invalid/a.png" onerror="x()">',
        "<script>x()</script>",
        "![a](http://pictures.invalid/a.png)",
        "![a][b]\n\n[b]: http://pictures.invalid/a.png",
        "[a](javascript:x())",
        "```html\n<img src=x>\n```",
        '```"><img src=x>\na\n```',
        r"$\text{<img src=x>}$",
        r"$\text{&lt;img src=x&gt;}$",
        r"$\href{javascript:x()}{a}\style{background:url(http://pictures.invalid)}{b}$",
    ],
)
def test_html_stays_text_and_no_image_is_named(text):
    for tag, attributes in elements(text):
        assert tag not in ("img", "script") and not {"src", "style", "onerror"} & set(attributes)
        assert not attributes.get("href", "").startswith("javascript")
