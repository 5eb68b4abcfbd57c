"""An answer that has fallen into a loop is ended, and one that only looks alike from line to line is not."""

import pytest
import regex

from models.engine.output.repetition import LOOPED, LoopDetector
from tests.support.harness import running, user
from tests.support.program import run_json
from tests.support.stand_in import StandIn

INTRODUCTION = "The page has a title, two columns and a diagram. It reads as follows.\n"
LOOPS = {
    "a syllable": "erc",
    "a mark": "!",
    "a digit": "0",
    "blank lines": "\n\n",
    "a few words": "the man walks and ",
    "a sentence with commas": "I am sorry, but I cannot, truly, tell.\n",
    "Chinese": "视频中有一个人，",
    "Korean": "곧 ",
    "a clause of a charter": "pro quinquaginta marcis denariorum pura fide cum omnibus iuribus et attinentiis domus ",
    "one box": '{"bbox_2d": [10, 20, 30, 40], "label": "car"},\n',
}
NO_LOOPS = {
    "a table": "".join(f"| {n} | yes | no |\n" for n in range(400)),
    "a table of like rows": "| none | none | 0 |\n" * 150,
    "an empty form": "<tr><td></td><td></td></tr>" * 80,
    "CSV": "yes,no,n/a\n" * 200,
    "a matrix": "[0, 0, 0, 0],\n" * 150,
    "boxes": "".join(f'{{"bbox_2d": [{n}, 20, {n + 9}, 40], "label": "car"}},\n' for n in range(300)),
    "points": "".join(f"<|box_start|>({n},5),({n + 3},9)<|box_end|>" for n in range(300)),
    "a log": "".join(f"{n // 60}:{n % 60:02} Nothing moves.\n" for n in range(600)),
    "a refrain": "".join(f"Verse {n}.\n" + "We all sing along, " * 12 for n in range(30)),
}


def tokens_until_found(text, piece=r"\p{Han}|\d| ?\p{L}{1,4}|\s+|."):
    detector = LoopDetector()
    for count, token in enumerate(regex.findall(piece, text, regex.DOTALL), start=1):
        detector.add(token)
        if detector.found:
            return count
    return None


@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_is_found_after_hundreds_of_tokens(name):
    assert 400 <= tokens_until_found(INTRODUCTION + LOOPS[name] * 2000, r"\d| ?\p{L}{1,3}|.") <= 480


@pytest.mark.parametrize("name", NO_LOOPS)
def test_rows_that_look_alike_are_no_loop(name):
    assert tokens_until_found(INTRODUCTION + NO_LOOPS[name]) is None


def test_a_table_that_never_ends_is_a_loop_in_the_end():
    assert 4000 <= tokens_until_found(INTRODUCTION + "|      |\n" * 5000) <= 4100


def test_a_loop_is_found_in_large_pieces_too():
    assert tokens_until_found("the man walks and " * 2000, r".{200}") <= 20


def test_the_engine_ends_a_loop_and_says_so(checkpoint):
    with running(checkpoint("qwen2-2"), gpus="cpu") as model:
        [token] = model.engine.family.tokenize("a")
        logits = model.engine.family.logits

        def stuck(*arguments):
            result = logits(*arguments)
            result[..., token] = 1e4
            return result

        model.runner.family.logits = stuck
        reply = model.ask(user("Go on."), tokens=2000)
    assert (reply.finish_reason, reply.completion_tokens, reply.notes) == ("length", 400, [LOOPED])


@pytest.mark.parametrize("field", ["content", "reasoning_content"])
def test_another_servers_loop_is_ended_too(field):
    with StandIn() as other:
        other.deltas = [{field: word} for word in (" the", " man", " walks")] * 400
        reply = run_json("ask", "Go on.", "--backend", other.url, "--backend-key", "secret", here=True)
    assert (reply["finish_reason"], reply["completion_tokens"]) == ("length", 400) and LOOPED in reply["notes"]
