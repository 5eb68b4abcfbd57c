"""Lark rules for a call's arguments, written as a model writes them: in any order, and text without quotes."""

import json
import re
from collections.abc import Sequence
from typing import Any

from ..conversation import Schema
from .schema import DEFINITIONS, json_rule
from .validation import mismatch

END_OF_VALUE = "\n</parameter>\n"
ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$comment", "$schema", *DEFINITIONS}
PLAIN_OBJECT = {"type", "properties", "required", "additionalProperties", *ANNOTATIONS}
REFERENCE = re.compile(r"#/(\$defs|definitions)/(\w+)")
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # Qwen3.5's template writes these; Qwen3.6's, JSON
MOST_IN_ANY_ORDER = 64  # llguidance keeps one bit for each member
MOST_OBJECTS = 32  # of one function that get rules of their own. Any others keep the order of the schema
DATE, TIME = r"[0-9]{4}-[01][0-9]-[0-3][0-9]", r"[0-2][0-9]:[0-5][0-9]:[0-6][0-9](\.[0-9]+)?(Z|[+-][0-9]{2}:[0-9]{2})?"
FORMATS = {"date": DATE, "time": TIME, "date-time": f"{DATE}T{TIME}"}


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def in_any_order(rule: str, members: dict[str, str], required: Sequence[str], separator: str = "") -> str:
    """Rules for the members, each at most once, and the required ones without fail."""
    names = sorted(members, key=lambda name: name not in required)
    needed = sum(name in required for name in names)
    choices = [f'"" %if is_ones([0:{needed}])' if needed else '""']
    for bit, name in enumerate(names):
        member, unused = f"{members[name]} {rule}_rest::set_bit({bit})", f"bit_clear({bit})"
        if separator:
            choices.append(f"{member} %if eq(_, 0)")
            member, unused = f"{separator} {member}", f"and({unused}, ne(_, 0))"
        choices.append(f"{member} %if {unused}")
    return f"{rule}: {rule}_rest::0\n{rule}_rest::_ : " + "\n    | ".join(choices)


class Values:
    """The rules for the JSON values within one function's schema."""

    def __init__(self, root: Schema, lenient: bool) -> None:
        self.root, self.lenient, self._objects = root, lenient, 0
        self.has_plain_references = all(map(REFERENCE.fullmatch, re.findall(r'"\$ref": "([^"]*)"', json.dumps(root))))

    def resolved(self, node: Any) -> Schema:
        node = {key: node[key] for key in node if key not in ANNOTATIONS} if isinstance(node, dict) else {}
        if len(node) == 1 and (found := REFERENCE.fullmatch(str(node.get("$ref")))):
            target = self.root[found[1]][found[2]]
            return {key: target[key] for key in target if key not in ANNOTATIONS} if isinstance(target, dict) else {}
        return node

    def whole(self, node: Schema) -> Schema:
        """Adds to a part of the schema the definitions that it may refer to."""
        definitions = {key: self.root[key] for key in DEFINITIONS if key in self.root}
        return node | definitions if "$ref" in json.dumps(node) else node

    def lists_its_members(self, node: Schema) -> bool:
        properties = node.get("properties", {})
        return (
            self.has_plain_references
            and node.keys() <= PLAIN_OBJECT
            and node.get("type") == "object"
            and (bool(properties) or node.get("additionalProperties") is False)
            and len(properties) <= MOST_IN_ANY_ORDER
            and set(node.get("required", ())) <= set(properties)
            and all(isinstance(one, dict) for one in properties.values())
        )

    def rules(self, rule: str, schema: Schema) -> str:
        """llguidance's own rule for JSON holds an object's keys to the schema's order, so a plain object gets ours."""
        node = self.resolved(schema)
        if self._objects < MOST_OBJECTS and node.keys() == {"type", "items"} and node["type"] == "array":
            if self._takes_any_order(self.resolved(node["items"])):
                item = f"{rule}_item"
                return f'{rule}: "[" ({item} (/, ?/ {item})*)? "]"\n' + self.rules(item, node["items"])
        elif self._objects < MOST_OBJECTS and self._takes_any_order(node):
            self._objects += 1
            names = {name: f"{rule}_{number}" for number, name in enumerate(node["properties"])}
            members = {name: f"{literal(literal(name))} /: ?/ {value}" for name, value in names.items()}
            inner = in_any_order(f"{rule}_members", members, node.get("required", ()), "/, ?/")
            values = (self.rules(value, node["properties"][name]) for name, value in names.items())
            return "\n".join([f'{rule}: "{{" {rule}_members "}}"', inner, *values])
        return f"{rule}: {json_rule(self.whole(schema), self.lenient)}"

    def _takes_any_order(self, node: Schema) -> bool:
        is_closed = node.get("additionalProperties") is False
        return is_closed and self.lists_its_members(node) and len(node.get("properties", ())) > 1


class Parameter:
    """One argument in Qwen3.5's form. Text has no quotes, and any other value is JSON or one of Python's words."""

    def __init__(self, schema: Schema, values: Values) -> None:
        self._schema, self._values = values.whole(schema), values
        node = values.resolved(schema)
        options = [*map(values.resolved, node["anyOf"])] if node.keys() == {"anyOf"} else [node]
        self._words = {word: text for word, text in PYTHON_WORDS.items() if not mismatch(text, self._schema)}
        self._choices: list[str] = []
        self._texts: list[str] = []  # a Lark terminal for each kind of text, or "" for any
        self._others: list[Schema] = []
        for option in options:
            self._add(option)

    def _add(self, option: Schema) -> None:
        kinds = option.get("type", ["string", "number", "boolean", "null", "array", "object"])
        kinds, listed = [kinds] if isinstance(kinds, str) else kinds, option.get("enum", [option.get("const")])
        if "enum" in option or "const" in option:
            fitting = [one for one in listed if not mismatch(json.dumps(one), self._schema)]
            self._choices += [one for one in fitting if isinstance(one, str) and "</parameter>" not in one]
            rest = [one for one in fitting if not isinstance(one, str) or "</parameter>" in one]
            self._others += [{"enum": rest}] if rest else []
        elif "string" in kinds and (text := _text_terminal(option)) is not None:
            self._texts.append(text)
            rest = [kind for kind in kinds if kind != "string"]
            self._others += [option | {"type": rest}] if rest else []
        else:
            self._others.append(option)

    def rules(self, rule: str) -> str:
        end = literal(END_OF_VALUE)
        if "" in self._texts:
            return f"{rule}[lazy]: /(?s:.*)/ {end}"
        words, lines = [literal(word) for word in (*self._choices, *self._words)], []
        unquoted = [f"({text} & ~/(?s:.*\\n<\\/parameter>.*)/)" for text in self._texts] + words
        if self._texts:  # one terminal, since the lexer could not tell text from a JSON value by how it begins
            unquoted += [literal(text) for text in self._words.values()]
        choices = []
        if unquoted:
            choices.append(rule.upper())
            lines.append(f"{rule.upper()}: ({' | '.join(unquoted)}) {end}")
        for number, other in enumerate([] if self._texts else self._others):
            choices.append(f"{rule}_or{number} {end}")
            lines.append(self._values.rules(f"{rule}_or{number}", other))
        return "\n".join([f"{rule}: {' | '.join(choices)}", *lines])

    def to_json(self, text: str) -> str:
        if text in self._choices:
            return literal(text)
        if not self._texts or (self._others and not text.startswith('"')):
            value = self._words.get(text, text)
            if not self._texts or not mismatch(value, self._schema):
                return value
        return literal(text)

    def json_so_far(self, text: str) -> str:
        """How the value's JSON is sure to begin, while its text is still being written."""
        if not self._texts:
            return text if not self._choices and text.startswith(("[", "{")) else ""
        may_be_other = self._others and re.match(r"\s*([-\d\[{]|[A-Za-z]{0,5}\s*$)", text)
        return "" if may_be_other else literal(text)[:-1]


def _text_terminal(node: Schema) -> str | None:
    """What text may be, as a Lark terminal: "" for any, and None if only the rule for JSON can enforce it."""
    from llguidance import LLMatcher

    if {"$ref", "anyOf", "oneOf", "allOf", "not", "if"} & node.keys():
        return None
    if "type" not in node and node.keys() - {"format", "pattern", "minLength", "maxLength"}:
        return None
    conditions = []
    if node.get("minLength") or "maxLength" in node:
        conditions.append(f"/(?s:.{{{node.get('minLength', 0)},{node.get('maxLength', '')}}})/")
    if node.get("format") in FORMATS:
        conditions.append(f"/{FORMATS[node['format']]}/")
    if "pattern" in node:
        if not (found := re.fullmatch(r"\^((?:[^\\/|\n]|\\.)*)\$", node["pattern"])):
            return None
        conditions.append(f"/{found[1]}/".replace(r"\d", "[0-9]").replace(r"\w", "[0-9A-Za-z_]"))
    terminal = " & ".join(conditions)
    return None if terminal and LLMatcher.validate_grammar(f"start: TEXT\nTEXT: {terminal}") else terminal
