"""Whatever tokens the grammar allows, the call that is read from them is valid for its function."""

import json
import random

import jsonschema
import numpy as np
import pytest

from models.conversation import Request, Tool
from models.engine.output.detokenizer import Detokenizer
from models.engine.output.grammar import Constraint, GrammarCompiler
from tests import checkpoints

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
    "inner": {"type": "object", "properties": {"on": {"type": "boolean"}}},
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
        while not constraint.is_complete:
            token = int(draw.choice(np.flatnonzero(np.unpackbits(constraint.allowed(), bitorder="little"))))
            constraint.consume(token)
            assert text.add(token) == []
        [call] = constraint.calls
        jsonschema.validate(json.loads(call.arguments), schema | {"type": "object"})
