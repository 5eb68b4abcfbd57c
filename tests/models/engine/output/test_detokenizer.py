"""From tokens to text."""

import pytest

from models.engine.output.detokenizer import Detokenizer
from tests.support import checkpoints


def test_text_never_shows_half_a_character_or_a_stop_string():
    tokenizer = checkpoints.tokenizer([])
    ids = tokenizer.encode("猫在睡觉。END of it")
    assert any("\ufffd" in tokenizer.decode([token]) for token in ids)
    stream = Detokenizer(tokenizer, ("END",))
    assert [delta.text for token in ids if not stream.stopped for delta in stream.add(token)] == list("猫在睡觉。")
    cut = Detokenizer(tokenizer, ())
    assert [delta.text for deltas in [*map(cut.add, ids[:4]), cut.finish()] for delta in deltas] == ["猫"]


TAG_TOKENS = ["<think>", "</think>", "<|channel>", "<channel|>"]


@pytest.fixture(scope="module", params=["special", "added", "plain"])
def tokenizer(request):
    made = checkpoints.tokenizer(TAG_TOKENS * (request.param == "special"))
    made.add_tokens(TAG_TOKENS * (request.param == "added"))
    return made


def read(tokenizer, prompt, written, stop=()):
    stream = Detokenizer(tokenizer, stop)
    stream.begin(tokenizer.encode(prompt))
    deltas = [delta for token in tokenizer.encode(written) for delta in stream.add(token)] + stream.finish()
    joined = tuple("".join(delta.text for delta in deltas if delta.is_reasoning == kind) for kind in (True, False))
    assert joined == (stream.reasoning, stream.text)
    return joined


@pytest.mark.parametrize(
    ("prompt", "written", "reasoning", "answer"),
    [
        ("assistant\n<think>\n", "猫 < 狗\n\nSo.\n</think>\n\nA cat.", "猫 < 狗\n\nSo.", "A cat."),
        ("assistant\n<think>\n", "<think>\nHm.</think>Yes", "Hm.", "Yes"),
        ("assistant\n", "\n<think>\nHm.\n</think>\nYes", "Hm.", "Yes"),
        ("assistant\n", "<think>\n\n</think>\n\nYes", "", "Yes"),
        ("assistant\n<think>\n", "It is a </thi", "It is a </thi", ""),
        ("assistant\n<think>\n\n</think>\n\n", "Yes", "", "Yes"),
        ("model\n", "<|channel>thought\nHm.\n<channel|>Yes", "Hm.", "Yes"),
        ("model\n<|channel>thought\n<channel|>", "Yes", "", "Yes"),
        ("user\n<think>\nassistant\n", "Yes", "", "Yes"),
        ("What is <think>", "A tag", "", "A tag"),
        ("assistant\n", "<thin", "", "<thin"),
    ],
)
def test_reasoning_is_told_from_the_answer(tokenizer, prompt, written, reasoning, answer):
    assert read(tokenizer, prompt, written) == (reasoning, answer)


@pytest.mark.parametrize("written", ["Write <think>a</think> b", "<|channel>other<channel|> b", "</think>b"])
def test_any_other_tag_reads_as_stock_decodes_it(tokenizer, written):
    expected = tokenizer.decode(tokenizer.encode(written), skip_special_tokens=True)
    assert read(tokenizer, "assistant\n", written) == ("", expected)


def test_a_stop_string_ends_the_answer_and_not_the_reasoning(tokenizer):
    written = "One.\nTwo.\n</think>\n\nThree.\nFour."
    assert read(tokenizer, "assistant\n<think>\n", written, stop=("\n",)) == ("One.\nTwo.", "Three.")
