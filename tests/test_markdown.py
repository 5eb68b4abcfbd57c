"""What a model writes is drawn as Markdown, and can neither run nor fetch anything."""

from html.parser import HTMLParser

import pytest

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
