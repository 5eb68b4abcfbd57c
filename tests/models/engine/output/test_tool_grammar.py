"""Whatever tokens the grammar allows, the call that is read from them is valid for its function."""

import json
import random

import jsonschema
import numpy as np
import pytest

from models.conversation import Request, Tool
from models.engine.output.detokenizer import Detokenizer
from models.engine.output.grammar import Constraint, GrammarCompiler
from tests.support import checkpoints

SHORT = {"type": "string", "minLength": 1, "maxLength": 3}
PROPERTIES = {
    "short": SHORT,
    "maybe": {"anyOf": [SHORT, {"type": "null"}]},
    "unit": {"$ref": "#/$defs/Unit", "description": "Which."},
    "mixed": {"enum": ["1", 1, None]},
    "either": {"type": ["string", "null"], "enum": ["a", None]},
    "code": {"type": "string", "pattern": "^[a-c]{2}$"},
    "units": {"type": "array", "items": {"$ref": "#/$defs/Unit"}, "maxItems": 2},
    "数 量": {"type": "integer", "minimum": -3, "maximum": 12},
    "inner": {
        "type": "object",
        "properties": {"on": {"type": "boolean"}, "off": {"type": "null"}},
        "required": ["off"],
    },
    "flag": {"type": ["boolean", "null"]},
}
SCHEMAS = [
    {"properties": PROPERTIES, "required": ["unit"], "$defs": {"Unit": {"enum": ["m", 'm"\n', "true"]}}},
    {"properties": {"a>b": SHORT}, "required": ["a>b"]},
    {"anyOf": [{"properties": {name: SHORT}, "required": [name]} for name in "ab"]},
    {"properties": {}},
]


@pytest.mark.parametrize("form", ["json", "xml"])
@pytest.mark.parametrize("schema", SCHEMAS)
def test_any_allowed_tokens_make_a_valid_call(form, schema):
    tokenizer = checkpoints.tokenizer(["<end>"], eos_token="<end>")
    compiler, draw = GrammarCompiler(tokenizer, {0}), random.Random(0)
    request = Request((), tools=(Tool("f", "", schema),), tool_choice="required", parallel_tool_calls=False)
    for _ in range(8):
        constraint, text = Constraint(compiler, request, form), Detokenizer(tokenizer, ())
        text.begin([], constraint)
        pieces = []
        while not constraint.is_complete:
            token = int(draw.choice(np.flatnonzero(np.unpackbits(constraint.allowed(), bitorder="little"))))
            constraint.consume(token)
            pieces += [delta.tool_call for delta in text.add(token)]
        [call] = constraint.calls
        assert "".join(piece.arguments for piece in pieces) == call.arguments and {one.id for one in pieces} == {
            call.id
        }
        jsonschema.validate(json.loads(call.arguments), schema | {"type": "object"})


def written(text, schema, form, tokenizer=None, is_reasoning=False, **choice):
    """Each token of the text must be allowed. Gives the arguments, the reasoning, the words and the pieces."""
    tokenizer = tokenizer or checkpoints.tokenizer(["<end>"], eos_token="<end>")
    request = Request((), tools=(Tool("f", "", {"type": "object", **schema}),), **choice)
    constraint = Constraint(GrammarCompiler(tokenizer, {tokenizer.eos_token_id}), request, form)
    output, deltas = Detokenizer(tokenizer, ()), []
    output.begin(tokenizer.encode("assistant\n" + "<think>\n" * is_reasoning), constraint)
    for token in [*tokenizer.encode(text), tokenizer.eos_token_id]:
        allowed = constraint.allowed()
        assert allowed is None or allowed[token // 8] >> token % 8 & 1, (tokenizer.decode([token]), deltas[-3:])
        if token != tokenizer.eos_token_id:
            constraint.consume(token)
            deltas += output.add(token)
    pieces = [delta.tool_call.arguments for delta in deltas + output.finish() if delta.tool_call]
    assert "".join(pieces) == "".join(call.arguments for call in constraint.calls)
    return [json.loads(call.arguments) for call in constraint.calls], output.reasoning, output.text, pieces


def xml_call(**texts):
    parameters = "".join(f"<parameter={name}>\n{text}\n</parameter>\n" for name, text in texts.items())
    return f"<tool_call>\n<function=f>\n{parameters}</function>\n</tool_call>"


POINT = {"type": "object", "properties": {"x": {"type": "integer"}, "y": {"type": "integer"}}, "required": ["x", "y"]}
NATURAL = [
    ({"type": "boolean"}, True),
    ({"type": "boolean"}, False),
    ({"anyOf": [{"type": "integer"}, {"type": "null"}]}, None),
    ({"type": ["string", "null"]}, None),
    ({"type": ["string", "null"]}, "Nonesuch"),
    ({"enum": ["a", "b", None]}, None),
    ({"type": "string"}, "True"),
    ({"type": "string"}, "12"),
    ({"type": "number"}, 1e-05),
    ({"type": "string", "format": "date"}, "2026-12-31"),
    ({"type": "string", "format": "uri"}, "https://example.com/a"),
    ({"type": "string", "pattern": r"^\d{3}-[a-z]+$"}, "123-ab"),
    ({"type": ["string", "integer"]}, 7),
    ({"type": ["string", "integer"]}, "7 days"),
    ({"description": "Anything."}, "some words"),
    ({}, {"a": [True]}),
    ({"type": "array", "items": POINT}, [{"y": 1, "x": 2}, {"x": 3, "y": 4}]),
]


@pytest.mark.parametrize("style", ["qwen3.5", "qwen3.6", "json"])
def test_arguments_may_be_written_as_the_templates_write_them_and_in_any_order(style):
    schema = {"properties": {f"p{n}": one for n, (one, _) in enumerate(NATURAL)}, "required": ["p0", "p6"]}
    values = {f"p{n}": value for n, (_, value) in reversed(list(enumerate(NATURAL)))}
    plain = (str, bool, type(None), int, float) if style == "qwen3.5" else str
    text = xml_call(**{name: v if isinstance(v, plain) else json.dumps(v) for name, v in values.items()})
    if style == "json":
        text = f"<tool_call>\n{json.dumps({'name': 'f', 'arguments': values})}\n</tool_call>"
    assert written(text, schema, "json" if style == "json" else "xml")[0] == [values]


@pytest.mark.parametrize("text", [xml_call(b=1), xml_call(a="None"), xml_call(a=1).replace("</f", "<parameter=a>")])
def test_a_required_argument_cannot_be_left_out_or_null_and_none_comes_twice(text):
    with pytest.raises(AssertionError):
        written(text, {"properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}, "required": ["a"]}, "xml")


def test_a_long_text_comes_in_pieces():
    calls, _, _, pieces = written(xml_call(a='say "hi"\n' * 9), {"properties": {"a": {"type": "string"}}}, "xml")
    assert calls == [{"a": 'say "hi"\n' * 9}] and len(pieces) > 20


CALL, OTHER = xml_call(a=1), xml_call(a=2)


@pytest.mark.parametrize(
    ("text", "choice", "calls", "reasoning", "words"),
    [
        (f"So.\n{CALL}", "auto", [1], "So.", ""),
        (f"So.\n\n{CALL}\n{OTHER}\n</think>\n\n", "auto", [1, 2], "So.", ""),
        (f"So.\n{CALL}", "required", [1], "So.", ""),
        (f"So.\n{CALL}\n</think>\n\n{OTHER}", "auto", [2], f"So.\n{CALL}", ""),
        (f"{CALL}\nNo.</think>\n\nHello", "auto", [], f"{CALL}\nNo.", "Hello"),
        (f"I write <tool_call> next.\n</think>\n\n{CALL}", "required", [1], "I write <tool_call> next.", ""),
        ("I write <tool_call>", "auto", [], "I write <tool_call>", ""),
    ],
)
def test_a_call_in_the_think_block_counts_unless_it_was_a_draft(text, choice, calls, reasoning, words):
    found = written(text, {"properties": {"a": {"type": "integer"}}}, "xml", is_reasoning=True, tool_choice=choice)
    assert found[:3] == ([{"a": value} for value in calls], reasoning, words)
