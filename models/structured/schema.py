"""JSON Schemas: reading them, refusing those that cannot be enforced, and their rule in llguidance's grammars."""

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .. import limits
from ..conversation import Schema, Tool
from ..errors import UserError
from ..notes import Text

ANY_OBJECT: Schema = {"type": "object"}
# A space after a comma or a colon is the only white space, so a model cannot lose itself in it.
COMPACT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
OPENS_AN_OBJECT = {"additionalProperties", "patternProperties", "minProperties", "anyOf", "oneOf", "$ref"}
DEFINITIONS = ("$defs", "definitions")


def read_schema(source: Any) -> Schema:
    """Reads a schema from a dict, a pydantic model or a file. OpenAI's `response_format` may be around it."""
    if hasattr(source, "model_json_schema"):
        source = source.model_json_schema()
    elif isinstance(source, str | os.PathLike):
        source = _read_file(Path(source))
    for wrapper in ("json_schema", "schema"):
        source = source.get(wrapper, source) if isinstance(source, dict) else source
    if not isinstance(source, dict):
        raise UserError("A schema is a JSON object. In Python, give a dict, a file's path or a pydantic model.")
    check_schema(source)
    return source


def _read_file(path: Path) -> Any:
    try:
        with path.expanduser().open("rb") as file:
            data = file.read((most := 16 * limits.SCHEMA_CHARACTERS) + 1)  # the file may be indented
        if len(data) > most:
            raise _too_large(len(data))
        return json.loads(data)
    except (OSError, ValueError, RecursionError) as error:
        cause = getattr(error, "strerror", None) or error
        raise UserError("The schema {path} cannot be read as JSON: {cause}.", path=path, cause=cause) from None


def check_schema(schema: Schema) -> None:
    _check_size([schema])
    if cause := problem(schema):
        raise UserError("The schema cannot be used: {cause}.", cause=cause)


def check_tools(tools: Sequence[Tool]) -> None:
    _check_size([tool.parameters | {"description": tool.description} for tool in tools])
    for tool in tools:
        if cause := problem(arguments_schema(tool), lenient=not tool.strict):
            raise UserError("The parameters of the tool '{name}' cannot be used: {cause}.", name=tool.name, cause=cause)


def arguments_schema(tool: Tool) -> Schema:
    return tool.parameters | ANY_OBJECT


def _too_large(count: int) -> UserError:
    return UserError(
        "The schema, or the list of tools, is too large: {count:,} characters, where the limit is {limit:,}.",
        count=count,
        limit=limits.SCHEMA_CHARACTERS,
    )


def _check_size(schemas: list[Schema]) -> None:
    try:
        count = sum(len(json.dumps(schema, ensure_ascii=False, allow_nan=False)) for schema in schemas)
    except (TypeError, ValueError, RecursionError) as error:
        raise UserError("The schema cannot be used: {cause}.", cause=error) from None
    if count > limits.SCHEMA_CHARACTERS:
        raise _too_large(count)


def _past_a_limit(schema: Schema) -> str:
    """Names the limit that a schema is past. Each `$ref` counts as leading to the deepest use of the next."""
    depths: dict[object, int] = {}
    has_bases = json.dumps(schema).count('"$id"') > 1  # then the same `$ref` may lead to several places
    level: list[Any] = [schema]
    depth = 0
    while level:
        depth += 1
        objects = [node for node in level if isinstance(node, dict)]
        depths |= {id(node) if has_bases else str(node["$ref"]): depth for node in objects if "$ref" in node}
        keys = (node.get(name) for node in objects for name in ("properties", "required"))
        if any(isinstance(names, dict | list) and len(names) > limits.SCHEMA_PROPERTIES for names in keys):
            return Text("an object has more than {limit:,} properties", limit=limits.SCHEMA_PROPERTIES)
        children = (child for node in level for child in (node.values() if isinstance(node, dict) else node))
        level = [child for child in children if isinstance(child, dict | list | tuple)]
    is_too_deep = depth + sum(depths.values()) > limits.SCHEMA_NESTING
    return Text("it is nested too deeply, or has too many definitions") if is_too_deep else ""


def problem(schema: Schema, lenient: bool = False) -> str:
    """Why llguidance cannot enforce it, or "". With `lenient`, it passes over the keywords that it does not know."""
    from llguidance import LLMatcher  # late, so that `import shardchat` stays quick

    return _past_a_limit(schema) or cause_in(LLMatcher.validate_grammar(f"start: {json_rule(schema, lenient)}"))


def cause_in(message: str) -> str:
    """llguidance's message, without its place in a grammar that the user has never seen, or advice on its options."""
    message = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", message)
    return " ".join(re.split(r"\n\s*\d+ \| | Enable '", message)[0].split())[:300].rstrip(".")


def json_rule(schema: Schema, lenient: bool = False) -> str:
    return "%json " + json.dumps(schema | {"x-guidance": COMPACT | {"lenient": lenient}})


def closed(schema: Schema, lenient: bool = False) -> Schema:
    """The schema, with no other keys in an object that lists its own. A model would else go on inventing some."""
    narrower = schema if '"allOf"' in json.dumps(schema) else _close(schema)
    return schema if narrower == schema or problem(narrower, lenient) else narrower


def _close(node: Any) -> Any:
    if isinstance(node, list):
        return [*map(_close, node)]
    if not isinstance(node, dict):
        return node
    properties, required = node.get("properties"), node.get("required", [])
    inner = ("items", "prefixItems", *(() if properties else ("anyOf", "oneOf")))
    node = node | {key: _close(node[key]) for key in inner if key in node}
    for key in ("properties", *DEFINITIONS):
        if isinstance(node.get(key), dict):
            node[key] = {name: _close(one) for name, one in node[key].items()}
    lists_its_keys = properties and isinstance(properties, dict) and not OPENS_AN_OBJECT & node.keys()
    if lists_its_keys and isinstance(required, list) and {*map(str, required)} <= {*node["properties"]}:
        node["additionalProperties"] = False
    return node
