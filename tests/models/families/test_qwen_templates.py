"""What Qwen's published templates and processors demand. With TEST_QWEN, the real files are tried too."""

import contextlib
import json
import os
import shutil
from pathlib import Path

import pytest
from PIL import Image
from safetensors.torch import load_file, save_file

from models.conversation import Attachment, Message, Request, Tool
from models.errors import UserError
from models.families.templates import BREAK
from models.results import ToolCall
from models.serving.manager import Manager
from models.settings import Generation, Settings
from tests.support import checkpoints
from tests.support.harness import user
from tests.support.program import ROOT
from tests.support.tools import Here

PUBLISHED = Path(os.environ.get("TEST_QWEN") or ROOT.parent / "shared/qwen")
TEMPLATES = {
    "Qwen2.5-VL/chat_template.json": "qwen2.5",
    "Qwen3-VL-Instruct/chat_template.json": "qwen3",
    "Qwen3.5/chat_template.jinja": "qwen3.5",
    "Qwen3.6/chat_template.jinja": "qwen3.5",
}
WEATHER = Tool("weather", "Tells it.", {"type": "object", "properties": {"city": {"type": "string"}}})
LOOP = (
    user("Is it wet?"),
    Message("assistant", ("",), (ToolCall("c1", "weather", '{"city": "Oslo"}'),), reasoning="Ask the tool"),
    Message("tool", ("Rain",), tool_call_id="c1"),
)


@pytest.fixture
def load(checkpoint, tmp_path):
    """Gives `ask`, whose replies have the `prompt` that the model read. A name may be that of a published template."""

    def start(name, template=None, change=lambda folder: None):
        if name in TEMPLATES:
            if not (PUBLISHED / name).is_file():
                pytest.skip("Qwen's published files are not here. TEST_QWEN names their folder.")
            text = (PUBLISHED / name).read_text()
            name, template = TEMPLATES[name], json.loads(text)["chat_template"] if name.endswith("json") else text
        folder = shutil.copytree(checkpoint(name), tmp_path / "model")
        if template:
            (folder / "chat_template.jinja").write_text(template)
        change(folder)
        manager = stack.enter_context(contextlib.closing(Manager(Settings(model=str(folder)), lambda s, _: Here(s))))
        manager.apply(manager.settings).result()

        def ask(*messages, generation=(), **fields):
            request = Request(messages, Generation(**dict(generation) or {"max_new_tokens": 3}), **fields)
            *_, reply = manager.submit(request)
            tokenizer = manager.backend.running.engine.family.tokenizer
            vars(reply)["prompt"] = tokenizer.decode(manager.backend.last.prompt.ids)
            return reply

        ask.manager = manager
        return ask

    with contextlib.ExitStack() as stack:
        yield start


@pytest.mark.parametrize(
    "name", ["qwen3", "qwen3.5", *(pytest.param(one, marks=pytest.mark.slow) for one in TEMPLATES)]
)
def test_every_messages_text_reaches_the_model(load, name):
    roles = ["system", "system", "user", "assistant", "system", "user"]
    texts = ["Be brief", "Be kind", "First", "Before </think> after", "It is night", "Second"]
    prompt = load(name)(*(Message(role, (text,)) for role, text in zip(roles, texts, strict=True))).prompt
    assert all(text in prompt for text in texts) and BREAK not in prompt


def test_a_template_with_no_system_role_gets_it_in_the_question_and_any_other_loss_is_an_error(load):
    ask = load("qwen3", checkpoints.CHATML.replace("m in messages %}", "m in messages[-2:] if m.role != 'system' %}"))
    assert "user\nBe brief\n\nWhy?" in ask(Message("system", ("Be brief",)), user("Why?")).prompt
    with pytest.raises(UserError, match="leave out a message from the user"):
        ask(user("One"), Message("assistant", ("Two",)), user("Three"))


def test_a_thinking_model_answers_at_once_in_tasks_with_a_schema_and_when_told_to(load):
    ask, short = load("qwen3", checkpoints.ALWAYS_THINKING), {"max_new_tokens": 3}
    for fields in (
        {"low_priority": True},
        {"schema": {"type": "integer"}},
        {"generation": short | {"thinking": "off"}},
    ):
        reply = ask(user("Why?"), **fields)
        assert reply.prompt.endswith("<think>\n\n</think>\n\n") and reply.text and not reply.reasoning
        assert reply.run["temperature"] == 0
    sampled = {"max_new_tokens": 16, "seed": 1}  # a few random tokens may make no text
    for fields in ({"generation": sampled}, {"low_priority": True, "generation": sampled | {"thinking": "on"}}):
        reply = ask(user("Why?"), **fields)
        assert reply.reasoning and reply.run["temperature"] == 0.6 and "no switch" not in str(reply.notes)


def test_thinking_has_the_model_cards_sampling_unless_the_user_set_another(load):
    ask = load("qwen3.5")

    def sampling(**given):
        run = ask(user("Why? " * 396), generation=given).run  # the context soon ends the answer
        return run["temperature"], run["top_p"], run.get("top_k"), run["max_new_tokens"]

    assert sampling(thinking="on") == (0.6, 0.95, 20, 32768)
    assert sampling(thinking="on", temperature=0, max_new_tokens=2) == (0, 0.95, 20, 2)
    assert sampling(thinking="off") == (0, 1, None, 1024)
    ask.manager.admission.is_locked = True
    assert sampling(thinking="on") == (0.6, 0.95, 20, 1024)


def test_a_tiny_picture_gets_the_processors_least_size(load, tmp_path):
    Image.new("RGB", (96, 64), "red").save(path := tmp_path / "tiny.png")
    assert load("qwen3")(user(Attachment(path, "tiny.png"), "What?")).media[0].tokens == 70


@pytest.mark.parametrize("name", ["qwen3.5", pytest.param("Qwen3.5/chat_template.jinja", marks=pytest.mark.slow)])
def test_reasoning_is_kept_within_a_tool_loop(load, name):
    ask = load(name, None if name in TEMPLATES else checkpoints.with_tools(checkpoints.THINKING, "xml"))
    assert "<think>\nAsk the tool\n</think>" in ask(*LOOP, tools=(WEATHER,)).prompt
    assert "Ask the tool" not in ask(*LOOP, Message("assistant", ("Yes",)), user("And now?"), tools=(WEATHER,)).prompt


def test_qwen2_5_vl_is_given_tools_in_qwen2_5s_format(load):
    reply = load("qwen2.5")(*LOOP, tools=(WEATHER,))
    assert reply.prompt.startswith("<|im_start|>system\nYou are a helpful assistant.\n\n# Tools\n") and not reply.notes
    assert f"<tools>\n{json.dumps(WEATHER.to_json())}\n</tools>" in reply.prompt
    assert reply.prompt.endswith(
        '<|im_start|>assistant\n<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
        "<|im_end|>\n<|im_start|>user\n<tool_response>\nRain\n</tool_response><|im_end|>\n<|im_start|>assistant\n"
    )


def test_weights_that_are_not_used_are_named(load):
    def add(folder):
        weights = load_file(folder / "model.safetensors")
        spare = {name: weights["lm_head.weight"].clone() for name in ("v_head.weight", "mtp.layers.0.mlp.up.weight")}
        save_file(weights | spare, folder / "model.safetensors", {"format": "pt"})
        save_file(spare, folder / "projector.safetensors")
        (folder / "optimizer.pt").write_bytes(b"state")

    notes = load("qwen3.5", change=add).manager.backend.plan.notes
    assert "These weights of model are not used: projector.safetensors, v_head.weight." in notes
