"""The two forms in which Qwen models call a tool: a grammar for each, and a reader of what that grammar lets through.

Between the tags is either `{"name": ..., "arguments": ...}`, or, from Qwen3.5 on, `<function=NAME>` with a
`<parameter=NAME>` for each argument. A parameter's value is JSON, except that text has no quotes.
"""

import json
import re
import secrets
from dataclasses import dataclass
from typing import Any, Literal

from ..conversation import Schema, Tool, ToolCall
from ..utils.i18n import Text
from .schema import DEFINITIONS, arguments_schema, closed, json_rule, problem

CallFormat = Literal["json", "xml"]
OPENING, CLOSING = "<tool_call>", "</tool_call>"
CUT_OFF = Text("The answer ended in the middle of a tool call, which was left out.")
END_OF_VALUE = "\n</parameter>\n"
PARAMETER = re.compile(r"<parameter=([^>\n]*)>\n(.*?)\n</parameter>\n", re.DOTALL)
XML_CALL = re.compile(
    rf"\s*{OPENING}\n<function=([^>\n]*)>\n((?>{PARAMETER.pattern})*)</function>\n{CLOSING}", re.DOTALL
)
JSON_CALL = re.compile(rf'\s*{OPENING}\n{{"name": "([^"]*)", "arguments": (.*)}}\n{CLOSING}')
ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$comment", "$schema", *DEFINITIONS}
PLAIN_OBJECT = {"type", "properties", "required", "additionalProperties", *ANNOTATIONS}
REFERENCE = re.compile(r"#/(\$defs|definitions)/(\w+)")


def new_call(name: str, arguments: str) -> ToolCall:
    return ToolCall(f"call_{secrets.token_hex(12)}", name, arguments)


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


@dataclass
class Unquoted:
    """A parameter whose value is text: one of `choices`, or else any of a length within `lengths`."""

    choices: list[str] | None
    lengths: tuple[int, int | None] = (0, None)
    may_be_null: bool = False

    def rules(self, name: str) -> str:
        end, (least, most) = literal(END_OF_VALUE), self.lengths
        if self.choices is not None:
            choices = self.choices + ["null"] * self.may_be_null
            return f"{name}: " + " | ".join(literal(choice + END_OF_VALUE) for choice in choices)
        if not least and most is None:
            return f"{name}[lazy]: /(?s:.*)/ {end}"
        text = rf"(/(?s:.{{{least},{'' if most is None else most}}})/ & ~/(?s:.*\n<\/parameter>.*)/)"
        null = ' | "null"' * self.may_be_null
        return f"{name}: {name.upper()}\n{name.upper()}: ({text}{null}) {end}"

    def to_json(self, text: str) -> str:
        is_null = self.may_be_null and (text == "null" or (text == "None" and self.choices is None))
        return "null" if is_null else literal(text)


def _unquoted(node: Any, root: Schema) -> Unquoted | None:
    """None for a parameter that is written as JSON, as text with a pattern or a format is too."""

    def resolved(node: Any) -> Schema:
        node = {key: node[key] for key in node if key not in ANNOTATIONS} if isinstance(node, dict) else {}
        if len(node) == 1 and (found := REFERENCE.fullmatch(str(node.get("$ref")))):
            target = root[found[1]][found[2]]
            return {key: target[key] for key in target if key not in ANNOTATIONS} if isinstance(target, dict) else {}
        return node

    node, may_be_null = resolved(node), False
    if set(node) == {"anyOf"} and len(options := [one for one in node["anyOf"] if one != {"type": "null"}]) == 1:
        node, may_be_null = resolved(options[0]), len(node["anyOf"]) > 1
    kinds = node.get("type", "string" if "enum" in node or "const" in node else "")
    kinds = {kinds} if isinstance(kinds, str) else set(kinds)
    if kinds - {"null"} != {"string"}:
        return None
    if node.keys() <= {"type", "minLength", "maxLength"}:
        return Unquoted(None, (node.get("minLength", 0), node.get("maxLength")), may_be_null or "null" in kinds)
    if set(node) - {"type"} not in ({"enum"}, {"const"}):
        return None
    values = node.get("enum") or [node.get("const")]
    choices = [value for value in values if isinstance(value, str) and "</parameter>" not in value]
    if len(choices) + (has_null := None in values and "null" in kinds) < len(values):
        return None
    return Unquoted(choices, may_be_null=may_be_null or has_null)


class Function:
    """How one tool is called. One whose schema cannot be cut into parameters is called in JSON by any model."""

    def __init__(self, tool: Tool, form: CallFormat) -> None:
        self.name, schema = tool.name, arguments_schema(tool)
        self._unenforced = problem(schema)
        if schema.keys() <= {"type", "properties", *ANNOTATIONS} and schema.get("properties") == {}:
            schema["additionalProperties"] = False  # as clients describe a function without arguments
        self.schema = closed(schema, lenient=bool(self._unenforced))
        self.form = form if self._has_only_parameters() else "json"
        properties = self.schema.get("properties", {}) if self.form == "xml" else {}
        self._parameters = {name: _unquoted(one, self.schema) for name, one in properties.items()}

    def _has_only_parameters(self) -> bool:
        properties, text = self.schema.get("properties", {}), json.dumps(self.schema)
        return (
            self.schema.keys() <= PLAIN_OBJECT
            and (bool(properties) or self.schema.get("additionalProperties") is False)
            and set(self.schema.get("required", ())) <= set(properties)
            and all(isinstance(one, dict) and not re.search("[>\n]", name) for name, one in properties.items())
            and all(map(REFERENCE.fullmatch, re.findall(r'"\$ref": "([^"]*)"', text)))
        )

    @property
    def notes(self) -> list[str]:
        note = Text(
            "A part of the schema of '{name}' was not enforced ({cause}).", name=self.name, cause=self._unenforced
        )
        return [note] if self._unenforced else []

    def rules(self, rule: str) -> str:
        """In Lark, for what stands between the tags. `rule` names the first, and begins the names of the others."""
        lenient = bool(self._unenforced)
        if self.form == "json":
            head = literal(f'\n{{"name": "{self.name}", "arguments": ')
            return rf'{rule}: {head} {json_rule(self.schema, lenient)} "}}\n"'
        definitions = {key: self.schema[key] for key in DEFINITIONS if key in self.schema}
        steps, values = [literal(f"\n<function={self.name}>\n")], []
        for number, (name, unquoted) in enumerate(self._parameters.items()):
            value, opening = f"{rule}_{number}", literal(f"<parameter={name}>\n")
            steps.append(f"({opening} {value})" + "?" * (name not in self.schema.get("required", ())))
            schema = self.schema["properties"][name]
            as_json = json_rule(schema | definitions if "$ref" in json.dumps(schema) else schema, lenient)
            values.append(unquoted.rules(value) if unquoted else f"{value}: {as_json} {literal(END_OF_VALUE)}")
        return "\n".join([rf'{rule}: {" ".join(steps)} "</function>\n"', *values])

    def arguments(self, body: str) -> str:
        if self.form == "json":
            return body
        values = ((name, self._parameters[name], text) for name, text in PARAMETER.findall(body))
        pairs = (f"{literal(name)}: {kind.to_json(text) if kind else text}" for name, kind, text in values)
        return "{" + ", ".join(pairs) + "}"


def read_call(text: str, functions: dict[str, Function]) -> tuple[ToolCall | None, str]:
    """The call that the text begins with, once that is whole, and the text that is left."""
    if CLOSING not in text or not (found := JSON_CALL.match(text) or XML_CALL.match(text)):
        return None, text
    return new_call(found[1], functions[found[1]].arguments(found[2])), text[found.end() :]
