"""Schemas, tools and prefixes on another server, and from the command line and Python."""

import json

import openai
import pytest

import shardchat
from models.serving.manager import make_backend
from tests.support.program import asking, part, refused, run, run_json
from tests.support.scripted import InProcess
from tests.support.stand_in import StandIn
from tests.support.tools import NOTE, SEEN, Animal, calls_of, streamed

DOG = '{"kind": "dog", "legs": 4, "name": "Rex"}'


def piece(index, **function):
    return {"tool_calls": [{"index": index, "function": function}]}


def test_tools_are_passed_on_and_a_server_that_ignores_a_field_is_named(tmp_path, files):
    with StandIn() as far, InProcess(tmp_path, make_backend, backend=far.url, backend_key="secret") as server:
        prefixed = {"continue_final_message": True}
        for options, said in (
            ({"tools": [NOTE], "tool_choice": "required"}, "ignored tool_choice"),
            ({"response_format": {"type": "json_object"}}, "ignored response_format"),
            ({"extra_body": prefixed}, "continue_final_message"),
        ):
            with pytest.raises(openai.BadRequestError, match=said):
                server.chat(asking("?"), {"role": "assistant", "content": "It"}, **options)

        far.deltas = [piece(0, name="note", arguments='{"text"'), piece(0, arguments=': "a"}')]
        result = asking("done", part(files["photo"])) | {"role": "tool", "tool_call_id": "c1"}
        [choice] = streamed(server, asking("?"), SEEN, result, tools=[NOTE], presence_penalty=0.5).choices
        assert (calls_of(choice), choice.finish_reason) == ([("note", {"text": "a"})], "tool_calls")
        sent = far.streams[-1]
        assert (sent["tools"], sent["tool_choice"], sent["presence_penalty"]) == ([NOTE], "auto", 0.5)
        assert sent["messages"][1:3] == [SEEN, result | {"content": "done"}]
        assert sent["messages"][3]["content"][1]["type"] == "image_url"

        far.deltas, far.refused_field = [{"content": "Words"}], "tools"
        reply = server.chat(asking("?"), tools=[NOTE], n=2)
        assert [one.message.content for one in reply.choices] == ["Words"] * 2 and "without the tools" in reply.notes[0]


def test_ask_takes_a_prefix_and_a_schema_as_editors_save_it(tmp_path):
    (schema := tmp_path / "schema.json").write_text(json.dumps(Animal.model_json_schema()), "utf-16")
    with StandIn(owner="vllm") as far:
        flags = ["ask", "?", "--backend", far.url, "--backend-key", "secret"]
        far.deltas = [{"content": " a"}, {"content": " cat"}]
        assert run(*flags, "--prefix", "It is ", here=True).stdout == "It is a cat\n"
        assert far.streams[-1]["messages"][-1]["content"] == "It is" and far.streams[-1]["continue_final_message"]
        far.deltas = [{"content": DOG}]
        assert run_json(*flags, "--schema", schema, here=True)["text"] == DOG
        assert far.streams[-1]["response_format"]["json_schema"]["schema"] == Animal.model_json_schema()
        schema.write_text("{'type': 'object'}")
        assert "schema.json cannot be read as JSON" in refused(*flags, "--schema", schema, here=True)


def test_batch_takes_both_and_will_not_mix_answers_of_two_forms(tmp_path, files):
    (schema := tmp_path / "schema.json").write_text(json.dumps(Animal.model_json_schema()))
    with StandIn(owner="vllm") as far:
        far.deltas, output = [{"content": DOG}], tmp_path / "rows.jsonl"
        flags = ["batch", files["photo"], "--prompt", "?", "--backend", far.url, "--backend-key", "secret"]
        assert run_json(*flags, "--output", output, "--schema", schema, here=True)["answered"] == 1
        assert "response_format" in far.streams[-1]
        assert "another --schema" in refused(*flags, "--output", output, here=True)
        run_json(*flags, "--output", (output := tmp_path / "more.jsonl"), "--prefix", "A ", here=True)
        assert json.loads(output.read_text())["text"] == f"A {DOG}"


def test_python_takes_a_pydantic_model_and_a_prefix_on_another_shardchat(served):
    with shardchat.connect(served.url, max_new_tokens=100) as model:
        assert Animal.model_validate_json(model.ask("What?", schema=Animal, frequency_penalty=0.5).text)
        stream = model.stream("What?", prefix="The dog", max_new_tokens=4)
        assert "".join(stream) == stream.reply.text and stream.reply.text.startswith("The dog")
        with pytest.raises(shardchat.Error, match="Invalid type"):
            model.ask("What?", schema={"type": "animal"})
