"""The two forms in which Qwen models call a tool: a grammar for each, and a reader of what that grammar lets through.

Between the tags is either `{"name": ..., "arguments": ...}`, or, from Qwen3.5 on, `<function=NAME>` with a
`<parameter=NAME>` for each argument.
"""

import re
import secrets
from typing import Literal

from ..conversation import Tool
from ..notes import Note
from ..results import ToolCall
from ..utils.marks import unfinished
from .arguments import ANNOTATIONS, END_OF_VALUE, Parameter, Values, in_any_order, literal
from .schema import arguments_schema, closed, problem

CallFormat = Literal["json", "xml"]
OPENING, CLOSING = "<tool_call>", "</tool_call>"
CUT_OFF = Note("The answer ended in the middle of a tool call, which was left out.", "call_cut_off", "missed")
PARAMETER = re.compile(r"<parameter=([^>\n]*)>\n(.*?)\n</parameter>\n", re.DOTALL)
OPEN_PARAMETER = re.compile(r"<parameter=([^>\n]*)>\n(.*)", re.DOTALL)
HEAD = re.compile(rf'\s*{OPENING}\n(?:<function=([^>\n]*)>\n|{{"name": "([^"]*)", "arguments": )')
ENDS = {"json": f"}}\n{CLOSING}", "xml": f"</function>\n{CLOSING}"}


def new_call(name: str, arguments: str) -> ToolCall:
    return ToolCall(f"call_{secrets.token_hex(12)}", name, arguments)


def write_json_call(name: str, arguments: str) -> str:
    return f'{OPENING}\n{{"name": "{name}", "arguments": {arguments}}}\n{CLOSING}'


class Function:
    """How one tool is called. One whose schema cannot be cut into parameters is called in JSON by any model."""

    def __init__(self, tool: Tool, form: CallFormat) -> None:
        self.name, schema = tool.name, arguments_schema(tool)
        self._unenforced = problem(schema)
        if schema.keys() <= {"type", "properties", *ANNOTATIONS} and schema.get("properties") == {}:
            schema["additionalProperties"] = False  # as clients describe a function without arguments
        self.schema = closed(schema, lenient=bool(self._unenforced))
        self._values, properties = Values(self.schema, bool(self._unenforced)), self.schema.get("properties", {})
        has_parameters = self._values.lists_its_members(self.schema) and not re.search("[>\n]", "".join(properties))
        self.form = form if has_parameters else "json"
        self._parameters = {
            name: Parameter(properties[name], self._values) for name in properties if self.form == "xml"
        }

    @property
    def notes(self) -> list[Note]:
        note = Note(
            "A part of the schema of '{name}' was not enforced ({cause}).",
            "schema_unenforced",
            name=self.name,
            cause=self._unenforced,
        )
        return [note] if self._unenforced else []

    def rules(self, rule: str) -> str:
        """Writes in Lark what stands between the tags. `rule` names the first rule, and begins the others' names."""
        if self.form == "json":
            head = literal(f'\n{{"name": "{self.name}", "arguments": ')
            return rf'{rule}: {head} {rule}_json "}}\n"' + "\n" + self._values.rules(f"{rule}_json", self.schema)
        head, members, values = literal(f"\n<function={self.name}>\n"), {}, []
        for number, (name, parameter) in enumerate(self._parameters.items()):
            members[name] = literal(f"<parameter={name}>\n") + f" {rule}_{number}"
            values.append(parameter.rules(f"{rule}_{number}"))
        order = [in_any_order(f"{rule}_all", members, self.schema.get("required", ()))] if members else []
        parameters = f"{rule}_all" if members else ""
        return "\n".join([rf'{rule}: {head} {parameters} "</function>\n"', *order, *values])

    def read(self, body: str) -> tuple[str, int | None]:
        """The JSON that the arguments are sure to begin with, and where the call ends in the text, once it does."""
        end = ENDS[self.form]
        if self.form == "json":
            found = body.find(end)
            return (body[:found], found + len(end)) if found >= 0 else (body[: unfinished(body, [end])], None)
        pairs, place = [], 0
        while whole := PARAMETER.match(body, place):
            pairs.append(f"{literal(whole[1])}: {self._parameters[whole[1]].to_json(whole[2])}")
            place = whole.end()
        if body.startswith(end, place):
            return "{" + ", ".join(pairs) + "}", place + len(end)
        if begun := OPEN_PARAMETER.match(body, place):
            text = begun[2][: unfinished(begun[2], [END_OF_VALUE])]
            pairs.append(f"{literal(begun[1])}: {self._parameters[begun[1]].json_so_far(text)}")
        return "{" + ", ".join(pairs), None


class CallReader:
    """Reads calls from text that the grammar has let through, as it is written."""

    def __init__(self, functions: dict[str, Function]) -> None:
        self.calls: list[ToolCall] = []  # those that are whole
        self._functions, self._text = functions, ""
        self._begun: ToolCall | None = None  # with the arguments that have been given out

    @property
    def is_cut_off(self) -> bool:
        return bool(self._text.strip())

    def add(self, text: str) -> list[ToolCall]:
        """The new pieces of the calls' arguments. A call's first piece may be empty."""
        self._text += text
        pieces = []
        while head := HEAD.match(self._text):
            name = head[1] or head[2]
            arguments, end = self._functions[name].read(self._text[head.end() :])
            begun = self._begun or new_call(name, "")
            if (new := arguments[len(begun.arguments) :]) or not self._begun:
                pieces.append(ToolCall(begun.id, name, new))
            self._begun = ToolCall(begun.id, name, arguments)
            if end is None:
                break
            self.calls.append(self._begun)
            self._begun, self._text = None, self._text[head.end() + end :]
        return pieces
