"""The Chinese page leaves nothing in English."""

import re

import pytest

from tests import sentences
from webapp.language import Translator, preferred

CHINESE = Translator("zh")


def test_every_label_note_and_error_has_a_translation():
    assert {text: file for text, file in sentences.shown().items() if text not in CHINESE.catalogue} == {}


def test_every_sentence_is_recognised_once_its_values_are_filled_in():
    for english, chinese in CHINESE.catalogue.items():
        values = [f"<{number}>" for number in range(english.count("{}"))]
        assert all(value in chinese.format(*values) for value in values), english
        if english.endswith("."):
            filled = re.sub(r"\{\}", lambda _, rest=list(values): rest.pop(0), english)
            assert CHINESE.message(filled) == chinese.format(*values)


@pytest.mark.parametrize(
    "message",
    [
        "X needs 17.9 GiB at 32,768 tokens, and 14.0 GiB is free (GPU 0, GPU 1). It fits with `--quantize 8bit`.",
        "X needs 9 GiB at 2,048 tokens, and 1 GiB is free (GPU 0). At its smallest (quantization 4bit, 2,048 tokens) "
        "it needs 4.1 GiB. That takes 5 cards with 1.0 GiB free each.",
        "'a.mp4' cannot be used: it is 20.0 GiB, and --max-upload is 16.0 GiB.",
        "The model stopped: the worker hung for 30 seconds. It is being loaded again; try again shortly.",
        "The other server cannot be reached (111).",
        "Downloading the model: 40%",
    ],
)
def test_sentences_within_and_after_one_another(message):
    assert not re.search(r"[a-z]{2} [a-z]{2}", CHINESE.message(message))


@pytest.mark.parametrize(
    ("header", "language"), [("zh-CN,zh;q=0.9,en;q=0.8", "zh"), ("de,en;q=0.7,zh;q=0.3", "en"), ("", "en")]
)
def test_the_browsers_preference_decides(header, language):
    assert preferred(header) == language
