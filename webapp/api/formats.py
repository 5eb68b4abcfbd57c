"""The fields that give an answer its form: tools, tool calls and `response_format`."""

from typing import Annotated, Any, Literal

import pydantic_core
from pydantic import AfterValidator, BaseModel, Field, StringConstraints

from models.conversation import Schema, Tool, ToolCall
from models.errors import UserError
from models.structured.schema import ANY_OBJECT, check_schema

Name = Annotated[str, StringConstraints(pattern=r"^[\w.:/ -]{1,128}$")]


def _json_object(text: str) -> str:
    if not isinstance(pydantic_core.from_json(text := text.strip() or "{}"), dict):
        raise ValueError("it must be a JSON object")
    return text


class Function(BaseModel):
    name: Name
    description: str | None = None
    parameters: Schema | None = None
    strict: bool | None = None


class FunctionTool(BaseModel):
    type: Literal["function"] = "function"
    function: Function

    def to_tool(self) -> Tool:
        function = self.function
        parameters = function.parameters or ANY_OBJECT | {"properties": {}}
        if parameters.get("type", "object") != "object":
            raise UserError(f"The parameters of the tool '{function.name}' must have the type object.")
        return Tool(function.name, function.description or "", parameters, bool(function.strict))


class Allowed(BaseModel):
    mode: Literal["auto", "required"] = "auto"
    tools: list[FunctionTool] = Field(fail_fast=True)


class AllowedTools(BaseModel):
    type: Literal["allowed_tools"]
    allowed_tools: Allowed


class CalledFunction(BaseModel):
    name: Name
    arguments: Annotated[str, AfterValidator(_json_object)] = "{}"


class Call(BaseModel):
    id: str = Field(default="call", max_length=1024)
    function: CalledFunction

    def to_call(self) -> ToolCall:
        return ToolCall(self.id, self.function.name, self.function.arguments)


class NamedSchema(BaseModel):
    content: dict[str, Any] = Field(alias="schema")


class ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    content: dict[str, Any] | None = Field(None, alias="schema")  # as llama.cpp's clients give it

    def to_schema(self) -> Schema | None:
        if self.type == "text":
            return None
        schema = self.json_schema.content if self.json_schema else self.content
        if schema is None and self.type == "json_schema":
            raise UserError("A response_format of the type json_schema needs json_schema.schema.")
        check_schema(schema := ANY_OBJECT if schema is None else schema)
        return schema
