"""/v1/responses, and the older fields of chat completions, through the official client."""

import base64
import json

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.support.program import asking
from tests.support.tools import ADOPT, NOTE, Animal

TOOL = {"type": "function", "strict": False, **NOTE["function"]}
CALL = '<tool_call>\n{"name": "note", "arguments": {"text": "a long note about a dog"}}\n</tool_call>'


@pytest.fixture
def served_here(tool_model):
    return tool_model("json")


def both_ways(server, **options):
    """The response, once its stream has been found valid and to end in the same output."""
    whole = server.client.responses.create(model="any", **options)
    Response.model_validate(whole.model_dump(by_alias=True, exclude_unset=True))
    with server.client.responses.stream(model="any", **options) as stream:
        assert (list(stream)[-1].type, stream.get_final_response().output_text) == (
            "response.completed",
            whole.output_text,
        )
    events = list(server.client.responses.create(model="any", stream=True, **options))
    for number, event in enumerate(events):
        assert TypeAdapter(ResponseStreamEvent).validate_python(event.to_dict()).sequence_number == number
    assert [item.type for item in events[-1].response.output] == [item.type for item in whole.output]
    return whole, events


def test_text_pictures_and_files(served_here, wish, files):
    wish(served_here, "<think>Hm</think>A dog")
    url = "data:image/png;base64," + base64.b64encode(files["photo"].read_bytes()).decode()
    parts = [{"type": "input_image", "image_url": url, "detail": "auto"}, {"type": "input_text", "text": "What?"}]
    parts.append({"type": "input_file", "filename": "b.png", "file_data": url, "crop": [0, 0, 56, 56]})
    asked = {"input": [{"role": "user", "content": parts}], "instructions": "Be brief", "top_logprobs": 2}
    whole, events = both_ways(served_here, **asked, store=False, metadata={"a": "b"})
    assert (whole.output_text, whole.output[0].content[0].text, whole.status) == ("A dog", "Hm", "completed")
    assert "".join(event.delta for event in events if event.type == "response.output_text.delta") == "A dog"
    assert "system\nBe brief" in served_here.prompt() and [one["width"] for one in whole.media][1] == 56
    assert whole.usage.total_tokens == whole.usage.input_tokens + whole.usage.output_tokens > 20
    assert len(whole.output[1].content[0].logprobs[0].top_logprobs) == 2 and "unknown" not in str(whole.notes)


def test_json_and_an_answer_that_is_cut_off(served_here):
    responses = served_here.client.responses
    assert responses.parse(model="any", input="?", text_format=Animal, max_output_tokens=200).output_parsed.kind
    cut = responses.create(model="any", input="?", max_output_tokens=2)
    assert (cut.status, cut.incomplete_details.reason, cut.usage.output_tokens) == (
        "incomplete",
        "max_output_tokens",
        2,
    )


def test_a_tool_loop(served_here, wish):
    wish(served_here, "Wait.\n" + CALL)
    whole, events = both_ways(served_here, input="?", tools=[TOOL], max_output_tokens=200)
    call, pieces = whole.output[-1], [e.delta for e in events if e.type == "response.function_call_arguments.delta"]
    assert json.loads(call.arguments) == json.loads("".join(pieces)) == {"text": "a long note about a dog"}
    assert len(pieces) > 5 and whole.output_text == "Wait."
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Noted"}
    served_here.client.responses.create(model="any", input=[asking("?"), *whole.output, result], tools=[TOOL])
    assert "Wait." + CALL + "<|im_end|>\n<|im_start|>tool\nNoted" in served_here.prompt()


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"previous_response_id": "resp_1"}, "stores no responses"),
        ({"input": []}, "input"),
    ],
)
def test_what_needs_stored_state_is_refused_by_name(served_here, options, said):
    with pytest.raises(openai.BadRequestError, match=said):
        served_here.client.responses.create(**{"model": "any", "input": "?", "stream": True} | options)


def test_functions_as_home_assistant_sends_them(served_here, wish):
    wish(served_here, CALL)
    options = {"functions": [NOTE["function"]], "function_call": "auto", "max_tokens": -1}
    [choice] = served_here.chat(asking("?"), **options).choices
    assert (choice.finish_reason, choice.message.function_call.name) == ("function_call", "note")
    deltas = [chunk.choices[0].delta.function_call for chunk in served_here.chat(asking("?"), stream=True, **options)]
    assert "".join(one.arguments for one in deltas if one) == choice.message.function_call.arguments
    result = {"role": "function", "name": "note", "content": "Noted"}
    served_here.chat(asking("?"), choice.message.model_dump(), result, **options)
    assert CALL + "<|im_end|>\n<|im_start|>tool\nNoted" in served_here.prompt()


def test_allowed_tools_narrows_the_choice(served_here, wish):
    wish(served_here, CALL)
    allowed = {"mode": "required", "tools": [{"type": "function", "function": {"name": "adopt"}}]}
    options = {"tool_choice": {"type": "allowed_tools", "allowed_tools": allowed}, "parallel_tool_calls": False}
    reply = served_here.chat(asking("?"), tools=[NOTE, ADOPT], max_tokens=300, **options)
    assert reply.choices[0].message.tool_calls[0].function.name == "adopt"
