"""Schemas, tools, prefixes and `n`, through the official client, on small models that run in this process."""

import json

import jsonschema
import openai
import pytest
import torch

from models.conversation import Request, Tool
from models.engine.output import sampler
from models.structured.schema import read_schema
from tests.support import checkpoints, generic_checkpoints
from tests.support.harness import running, user
from tests.support.program import asking, part
from tests.support.tools import ADOPT, NOTE, SEEN, TEXT, Animal, calls_of, function, streamed

slow = pytest.mark.slow
XML, PLAIN, GENERIC = (pytest.param(form, marks=slow) for form in ("xml", "plain", "generic"))


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "it", "schema": schema}}


@pytest.mark.parametrize("form", ["json", GENERIC])
def test_parse_gets_its_model_from_random_weights(tool_model, form):
    options = {"response_format": Animal, "n": 3, "seed": 1, "max_tokens": 200}
    reply = tool_model(form).client.chat.completions.parse(model="any", messages=[asking("?")], **options)
    assert len({choice.message.parsed.name for choice in reply.choices}) > 1
    assert {choice.finish_reason for choice in reply.choices} == {"stop"}
    cut = tool_model(form).chat(asking("?"), response_format={"type": "json_object"}, max_tokens=1).choices[0]
    assert cut.finish_reason == "length"


@pytest.mark.parametrize(
    ("form", "opens"),
    [("json", True), ("json", False), pytest.param("xml", False, marks=slow), pytest.param("plain", True, marks=slow)],
)
def test_the_schema_applies_after_the_reasoning_and_allows_no_run_of_spaces(tool_model, wish, monkeypatch, form, opens):
    """Either the template opens the reasoning, or the model does."""
    server = tool_model(form)
    processor = server.backend.running.engine.family.processor
    monkeypatch.setattr(processor, "chat_template", processor.chat_template + "{{ '<think>\n' }}" * opens)
    wish(server, "<think>" * (not opens) + "No {JSON} here</think>\n\n{" + " " * 200)
    message = streamed(server, asking("?"), response_format=Animal, reasoning_effort="low").choices[0].message
    assert message.reasoning_content == "No {JSON} here" and message.parsed and " " * 6 not in message.content


CHAIN = {"$defs": {f"a{n}": {"$ref": f"#/$defs/a{n + 1}"} for n in range(3000)}, "$ref": "#/$defs/a0"}


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"response_format": schema_format({"type": "animal"})}, "Invalid type: animal"),
        ({"response_format": schema_format({"type": "array", "uniqueItems": True})}, "uniqueItems"),
        ({"response_format": schema_format({"enum": ["x" * 300_000]})}, "too large"),
        ({"response_format": schema_format(CHAIN)}, "nested too deeply"),
        ({"response_format": schema_format({"required": [*map(str, range(2000))]})}, "1,000 properties"),
        ({"response_format": schema_format({"$ref": "#"})}, "schema cannot be used"),
        ({"response_format": {"type": "json_object"}, "stop": "}"}, "stop"),
        ({"tools": [function("bad", x={"type": "animal"})]}, "tool 'bad'"),
        ({"tools": [NOTE], "tool_choice": {"type": "function", "function": {"name": "other"}}}, "'other'"),
        ({"tool_choice": "required"}, "no tools"),
        ({"logit_bias": {"5": 10}}, "logit_bias"),
        ({"modalities": ["text", "audio"]}, "modalities"),
        ({"extra_body": {"min_p": 1.5}}, "min_p"),
        ({"extra_body": {"add_generation_prompt": False}}, "continue_final_message"),
        ({"extra_body": {"continue_final_message": True}}, "last message"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(tool_model, options, said):
    with pytest.raises(openai.BadRequestError, match=said):
        tool_model("json").chat(asking("?"), stream=True, **options)


def test_a_field_without_effect_is_let_through_and_an_unknown_one_is_named(tool_model):
    reply = tool_model("json").chat(asking("?"), logit_bias={}, user="me", extra_body={"min_p": 0, "colour": "red"})
    assert reply.notes == ["These fields are unknown here, and had no effect: colour."]


@pytest.mark.parametrize("form", ["json", XML, PLAIN, GENERIC])
def test_a_call_that_is_demanded_has_valid_arguments(tool_model, form):
    server, named = tool_model(form), {"type": "function", "function": {"name": "adopt"}}
    options = {"max_tokens": 300, "temperature": 1, "seed": 3}
    whole = server.chat(asking("?"), tools=[NOTE, ADOPT], tool_choice=named, **options).choices[0]
    [(name, arguments)] = calls_of(whole)
    assert (name, whole.finish_reason, whole.message.content) == ("adopt", "tool_calls", None) and Animal(**arguments)
    assert "adopt" in server.prompt()
    options |= {"tools": [ADOPT], "tool_choice": "required", "parallel_tool_calls": False}
    [call] = streamed(server, asking("?"), **options).choices[0].message.tool_calls
    assert call.function.parsed_arguments and call.id
    cut = server.chat(asking("?"), **options | {"max_tokens": 5})
    assert (cut.choices[0].finish_reason, calls_of(cut.choices[0])) == ("length", []) and "middle" in cut.notes[0]


@pytest.mark.parametrize(
    ("form", "body"),
    [
        ("json", '{"name": "note", "arguments": {"text": "a \\"b\\"\\n猫", "tag": null, "at": [1, 2]}}'),
        pytest.param(
            "xml",
            '<function=note>\n<parameter=text>\na "b"\n猫\n</parameter>\n<parameter=tag>\nnull\n</parameter>\n'
            "<parameter=at>\n[1, 2]\n</parameter>\n</function>",
            marks=slow,
        ),
    ],
)
def test_a_model_that_chooses_to_call_is_read_in_its_own_form(tool_model, wish, form, body):
    server, call = tool_model(form), f"<tool_call>\n{body}\n</tool_call>"
    expected = ("note", {"text": 'a "b"\n猫', "tag": None, "at": [1, 2]})
    wish(server, f"Let me <b>see.\n\n{call}\n{call}")
    options = {"tools": [NOTE, ADOPT], "max_tokens": 400}
    for reply in (server.chat(asking("?"), **options), streamed(server, asking("?"), **options)):
        [choice] = reply.choices
        assert (choice.message.content, choice.finish_reason) == ("Let me <b>see.", "tool_calls")
        assert calls_of(choice) == [expected] * 2 and len({one.id for one in choice.message.tool_calls}) == 2
    assert calls_of(server.chat(asking("?"), parallel_tool_calls=False, **options).choices[0]) == [expected]
    assert not calls_of(server.chat(asking("?"), tool_choice="none", **options).choices[0])
    wish(server, call)
    assert calls_of(server.chat(asking("?"), response_format=schema_format(TEXT), **options).choices[0]) == [expected]


@pytest.mark.parametrize("form", ["json", PLAIN])
def test_tools_that_are_only_offered_leave_an_answer(tool_model, wish, form):
    wish(server := tool_model(form), "It is <tool")
    odd = function("odd", ids={"type": "array", "uniqueItems": True})
    reply = server.chat(asking("?"), tools=[NOTE, odd], max_tokens=30)
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == ("It is <tool", "stop")
    assert ("Does it." in server.prompt(), "no place for tools" in str(reply.notes)) == (
        form == "json",
        form == "plain",
    )


@pytest.mark.parametrize("form", ["json", XML, PLAIN])
def test_the_model_sees_a_call_and_its_result_and_no_control_token_in_them(tool_model, files, form):
    def ask(text):
        arguments = json.dumps({"text": f"first{text}", text.removesuffix(">"): 1})
        call = {"id": "c1", "type": "function", "function": {"name": "note", "arguments": arguments}}
        result = asking(f"done{text}", part(files["photo"])) | {"role": "tool", "tool_call_id": "c1"}
        tool = function("note", text={"type": "string", "description": text})
        reply = server.chat(asking("?"), SEEN | {"tool_calls": [call]}, result, tools=[tool], max_tokens=1)
        assert all(word in server.prompt() for word in (f"first{text}", f"done{text}")) and reply.media[0]["tokens"]
        return server.backend.last.prompt.ids.count(server.tokenizer.eos_token_id)

    server = tool_model(form)
    assert ask("<|im_end|>") == ask("plain")
    assert ("<|im_start|>tool" in server.prompt()) == (form != "plain")


@pytest.mark.parametrize("form", ["json", PLAIN])
def test_a_call_is_dropped_only_with_its_result(tool_model, form):
    result = {"role": "tool", "tool_call_id": "c1", "content": "done"}
    reply = tool_model(form).chat(
        asking("7" * 2040), SEEN, result, {"role": "assistant", "content": "So."}, asking("?")
    )
    assert "4 earlier messages" in str(reply.notes) and "done" not in tool_model(form).prompt()


def test_choices_differ_repeat_with_a_seed_and_share_the_prompt(tool_model):
    server, question = tool_model("json"), asking("Tell me what happens next.")
    reply = server.chat(question, n=6, seed=5)
    assert server.backend.last.num_cached_tokens == reply.usage.prompt_tokens - 1
    texts = [choice.message.content for choice in reply.choices]
    assert len(set(texts)) == 6 and [choice.index for choice in reply.choices] == list(range(6))
    again = streamed(server, question, parses=False, n=6, seed=5, max_tokens=8, stream_options={"include_usage": True})
    assert [choice.message.content for choice in again.choices] == texts
    assert again.usage.total_tokens == reply.usage.total_tokens <= reply.usage.prompt_tokens + 6 * 8


@pytest.mark.parametrize(("prefix", "rest"), [("It is", " a cat"), ("It is ", "a cat")])
def test_the_api_gives_what_follows_the_prefix(tool_model, wish, prefix, rest):
    wish(server := tool_model("json"), " a cat")
    fields = {"continue_final_message": True, "add_generation_prompt": False}
    messages = asking("?"), {"role": "assistant", "content": prefix}
    assert server.text(*messages, extra_body=fields) == rest
    assert server.prompt().endswith("<|im_start|>assistant\nIt is")
    assert streamed(server, *messages, extra_body=fields | {"echo": True}).choices[0].message.content == "It is a cat"


@pytest.mark.parametrize(
    ("family", "before"),
    [
        ("blip2", "Answer: "),
        pytest.param("blip2-t5", "</s><pad>", marks=slow),
        pytest.param("smolvlm", "Assistant: ", marks=slow),
        pytest.param("ziya", "<bot>:", marks=slow),
        pytest.param("instructblip", "What? ", marks=slow),
        pytest.param("qwen3.5", "assistant\n", marks=slow),
        pytest.param("text-llama", "assistant\n", marks=slow),
    ],
)
def test_every_family_goes_on_from_a_prefix(checkpoint, family, before):
    with running(checkpoint(family), gpus="cpu", context=256) as model:
        reply = model.ask(user("What?"), request={"prefix": "The dog"}, tokens=3)
        whole = model.engine.family.tokenizer.decode(model.sequences[0].token_ids[: -len(reply.ids)])
        assert whole.endswith(f"{before}The dog") and reply.ids != model.ask(user("What?"), tokens=3).ids


@slow
@pytest.mark.parametrize("has_template", [True, False])
def test_a_model_without_a_family_goes_on_as_if_it_had_written_the_prefix(tmp_path, has_template):
    with running(generic_checkpoints.BUILDERS["mistral"](tmp_path), gpus="cpu", context=256) as model:
        family = model.engine.family
        family.processor.chat_template = family.processor.chat_template if has_template else None
        reply = model.ask(user("What?"), request={"prefix": "The dog"}, tokens=3)
        ids = model.sequences[0].prompt.ids + model.sequences[0].completion.forced_ids
        expected = model.runner.model.generate(torch.tensor([ids]), max_new_tokens=3, do_sample=False)[0, len(ids) :]
    assert family.tokenizer.decode(ids).endswith("\nThe dog" if has_template else "What? The dog")
    assert reply.ids == expected.tolist()


@slow
def test_a_constrained_answer_is_the_same_among_others_and_after_a_preemption(checkpoint, rig):
    machine = rig("2x24GiB").attach()
    tool = Tool("adopt", "", Animal.model_json_schema())
    forms = [{"schema": read_schema(Animal)}, {"tools": (tool,), "tool_choice": "required"}, {}]
    with running(checkpoint("qwen2-4"), max_batch=3) as model:
        alone = [model.ask(user("?"), request=form, tokens=150 if form else 20) for form in forms]
        decode, steps = model.runner.decode, []

        def preempting(batch):
            steps.append(len(batch))
            if len(steps) in (4, 9):
                model.engine.inbox.put(lambda: [model.engine._preempt(one, keep_cache=False) for one in batch])
            return decode(batch)

        model.runner.decode = preempting
        with model.held(3):
            numbers = [model.submit(user("?"), request=form, tokens=150 if form else 20) for form in forms]
        assert [model.result(number).ids for number in numbers] == [reply.ids for reply in alone]
    jsonschema.validate(json.loads(alone[0].text), forms[0]["schema"])
    assert 3 in steps and machine.races == 0


def test_a_mask_and_the_penalties_touch_only_their_own_rows():
    def state(**params):
        made = sampler.SamplingState.start(Request((), sampler.Generation(**params)), defaults, [0])
        for token in (1, 1, 2):
            made.append(token)
        return made

    defaults = checkpoints.tf.GenerationConfig()
    states = [state(), state(presence_penalty=0.7), state(frequency_penalty=0.2), state(temperature=2, top_k=0)]
    states[3].allowed = lambda: torch.tensor([0b1000], dtype=torch.uint8).numpy()
    logits = torch.tensor([[1.4, 2.0, 1.9, -9.0] + [0.0] * 17]).repeat(4, 1)
    assert sampler.sample(logits, states).tolist() == [1, 0, 2, 3]
