"""Checks a value against a user's schema, in bounded time and without fetching anything."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

import jsonschema
import referencing
import regex

from ..conversation import Schema
from ..errors import gist

PATTERN_SECONDS = 0.05


def mismatch(text: str, schema: Schema) -> str:
    """Why the text is not JSON that fits the schema, or "".

    Matching a user's pattern might never end, and jsonschema sets no limit on that for the names of properties.
    """
    try:
        value = json.loads(text, parse_constant=int)  # which refuses NaN and Infinity
        if '"patternProperties"' not in (written := json.dumps(schema)):
            # A schema that names its draft would be checked by that draft's own class, with no limit either.
            rules = json.loads(written, object_hook=lambda one: {key: one[key] for key in one if key != "$schema"})
            Validator(rules, registry=referencing.Registry()).validate(value)
    except (ValueError, RecursionError, jsonschema.ValidationError) as error:
        return gist(error)
    return ""


def _match(_: Any, pattern: str, value: Any, __: Schema) -> Iterator[jsonschema.ValidationError]:
    with contextlib.suppress(TimeoutError, regex.error):
        if isinstance(value, str) and not regex.search(pattern, value, timeout=PATTERN_SECONDS):
            yield jsonschema.ValidationError(f"{value!r} does not match {pattern!r}")


Validator = jsonschema.validators.extend(jsonschema.Draft202012Validator, {"pattern": _match})
