"""Tools and schemas, and small models in this process that can be made to prefer a text."""

import contextlib
import json
from typing import Literal

import openai
import pydantic
import pytest

from models.backends.base import Backend
from models.engine.output import sampler
from tests.support import checkpoints, generic_checkpoints
from tests.support.harness import Running
from tests.support.scripted import InProcess

TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
TEXT = {"type": "string"}
SEEN = {
    "role": "assistant",
    "content": None,
    "tool_calls": [{"id": "c1", "type": "function", "function": {"name": "note", "arguments": '{"text": "first"}'}}],
}


class Animal(pydantic.BaseModel):
    kind: Literal["猫", "dog"]
    legs: int = pydantic.Field(ge=0, le=4)
    name: str = pydantic.Field(max_length=5)


def function(name, required=(), **properties):
    schema = {"type": "object", "properties": properties, "required": list(required)}
    return {"type": "function", "function": {"name": name, "description": "Does it.", "parameters": schema}}


NOTE = function("note", ["text"], text=TEXT, tag={"anyOf": [TEXT, {"type": "null"}]}, at={"type": "array"})


ADOPT = openai.pydantic_function_tool(Animal, name="adopt")


class Here(Backend):
    """The engine, without a worker."""

    def start(self, report):
        self.running = Running(self.settings.model, gpus="cpu", context=2048, max_batch=4)
        self.plan, self.sinks = self.running.plan, {}
        self.running.engine.emit = lambda number, event: self.sinks[number](event)

    def submit(self, request, sink):
        self.sinks[number := len(self.sinks)] = sink
        self.last = self.running.engine.submit(number, request)
        return lambda: self.running.engine.cancel(number)

    def close(self):
        self.running.close()


@pytest.fixture(scope="module")
def tool_model(tmp_path_factory):
    """Gives a server by its form of call. The XML model's tags are special tokens; the plain one spells them."""
    made = {}

    def build(form):
        folder = tmp_path_factory.mktemp(form)
        if form == "generic":
            generic_checkpoints.BUILDERS["mistral"](folder)
        else:
            processor = checkpoints.tf.AutoProcessor.from_pretrained(checkpoints.qwen2(folder, layers=1))
            if form != "plain":
                processor.tokenizer.add_tokens(TAGS, special_tokens=form == "xml")
                processor.chat_template = checkpoints.with_tools(checkpoints.CHATML, form)
                processor.save_pretrained(folder)
        server = stack.enter_context(InProcess(folder / "data", lambda settings, _: Here(settings), model=str(folder)))
        server.backend = server.state.manager.backend
        server.tokenizer = server.backend.running.engine.family.tokenizer
        server.prompt = lambda: server.tokenizer.decode(server.backend.last.prompt.ids)
        return server

    with contextlib.ExitStack() as stack:
        yield lambda form: made.get(form) or made.setdefault(form, build(form))


@pytest.fixture
def wish(monkeypatch):
    """Has the model prefer a text and then its end. The sampler's mask still has the last word."""

    def steer(server, text):
        ids = [*server.tokenizer.encode(text), server.tokenizer.eos_token_id]

        def sample(logits, states):
            for row, state in enumerate(states):
                logits[row, ids[min(state.num_sampled, len(ids) - 1)]] += 1000
            return sampler.sample(logits, states)

        monkeypatch.setattr("models.engine.output.logprobs.sample", sample)

    return steer


def streamed(server, *messages, parses=True, **options):
    with server.client.chat.completions.stream(model="any", messages=messages, **options) as stream:
        return stream.get_final_completion() if parses else stream.until_done().current_completion_snapshot


def calls_of(choice):
    return [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls or []]
