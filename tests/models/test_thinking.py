"""Reasoning on its way to users: the API, `ask`, Python, other servers and the page."""

import contextlib
import json
import shutil

import pytest
from playwright.sync_api import expect

import shardchat
from models.conversation import Request
from models.serving.manager import Manager
from models.settings import Settings
from tests.support import checkpoints
from tests.support.harness import running, user
from tests.support.program import asking, run, run_json
from tests.support.stand_in import StandIn

KEY = ["--backend-key", "secret"]
EFFORT_MARKS = {"low": 1, "medium": 2, "xhigh": 3}
ON = {"chat_template_kwargs": {"enable_thinking": True}}


@pytest.fixture
def server(serve, script):
    script.planned = False
    return serve()


def test_the_api_gives_reasoning_a_field_of_its_own_where_a_request_asks_for_it(server, script):
    def create(**more):
        return server.client.chat.completions.create(model="any", messages=[asking("Hi")], **more)

    assert create().choices[0].message.reasoning_content is None
    for switch in (ON, {"enable_thinking": True}, {"reasoning_effort": "low"}):
        message = create(extra_body=switch).choices[0].message
        assert (message.reasoning_content, message.content.rstrip("!")) == ("They said: Hi", "You said: Hi")
    deltas = [chunk.choices[0].delta.to_dict() for chunk in create(extra_body=ON, stream=True, seed=1)]
    assert deltas[1:-1] == [
        {"reasoning_content": "They said: "},
        {"reasoning_content": "Hi"},
        {"content": "You said: Hi"},
    ]
    cut = create(extra_body=ON, max_tokens=1)
    assert (cut.choices[0].message.content, cut.choices[0].finish_reason) == ("", "length")
    assert "still thinking" in cut.notes[0]
    server.state.manager.apply(server.state.manager.settings.replace(thinking="on")).result()
    for switch in ({}, {"reasoning_effort": "none"}, {"chat_template_kwargs": {"enable_thinking": False}}):
        create(extra_body=switch)
    assert [request.generation.thinking for request in script.requests[-3:]] == ["on", "off", "off"]


def test_ask_and_python_keep_reasoning_out_of_the_answer_and_the_history(server, script):
    result = run("ask", "Hi", "--backend", server.url, "--thinking", "on", here=True)
    assert result.stdout == "You said: Hi\n" and "Thinking: They said: Hi\n" in result.stderr
    with shardchat.connect(server.url) as model:
        chat = model.chat(thinking=True)
        stream = chat.stream("One")
        assert ("".join(stream), stream.reply.reasoning) == ("You said: One", "They said: One")
        assert chat.ask("Two", thinking="off").reasoning == ""
        assert [message.text for message in script.requests[-1].messages] == ["One", "You said: One", "Two"]
        assert sum("still thinking" in note for note in chat.ask("Three", max_new_tokens=1).notes) == 1


@pytest.mark.parametrize(
    ("deltas", "reasoning"),
    [
        ([{"reasoning_content": "\nHm."}, {"content": "\n\nYes. No"}], "Hm."),
        ([{"reasoning": "Hm.", "reasoning_content": "Hm.", "content": "Yes"}, {"content": ". No"}], "Hm."),
        ([{"reasoning": "Hm."}, {"content": "Yes. No"}], "Hm."),
        ([{"content": text} for text in ("<thi", "nk>\nHm.</th", "ink>Yes", ". No")], "Hm."),
        ([{"content": text} for text in ("Hm.\n</th", "ink>\n\nYes", ". No")], "Hm."),
        ([{"content": "Yes"}, {"content": ". No"}], ""),
    ],
)
def test_another_servers_reasoning_is_found_wherever_it_is_put(deltas, reasoning):
    with StandIn() as other:
        other.deltas = deltas
        manager = Manager(settings := Settings(backend=other.url, backend_key="secret", thinking="on"))
        with contextlib.closing(manager):
            manager.apply(settings).result()
            *_, reply = manager.submit(Request((user("Hi"),), settings.generation, stop=(".",)))
    assert (reply.reasoning, reply.text, reply.finish_reason) == (reasoning, "Yes", "stop")
    assert other.streams[0]["chat_template_kwargs"] == {"enable_thinking": True} and "stop" not in other.streams[0]


def test_the_switch_goes_to_servers_that_take_it():
    with StandIn(owner="vllm") as known, StandIn() as strict:
        run_json("ask", "Hi", "--backend", known.url, *KEY, here=True)
        assert known.streams[0]["chat_template_kwargs"] == {"enable_thinking": False}
        strict.is_strict = True
        run_json("ask", "Hi", "--backend", strict.url, *KEY, here=True)
        assert len(strict.streams) == 1
        reply = run_json("ask", "Hi", "--backend", strict.url, *KEY, "--thinking", "on", here=True)
        assert reply["text"] == "Two words" and "no switch for thinking" in reply["notes"][-1]


@pytest.mark.parametrize(
    ("asked", "given"), [("low", "low"), ("minimal", "low"), ("high", "xhigh"), ("medium", "medium"), ("auto", "xhigh")]
)
def test_a_template_gets_the_nearest_effort_that_it_takes(asked, given, with_levels):
    reply = with_levels.ask(user("Hi"), tokens=1, thinking="on", reasoning_effort=asked)
    plain = with_levels.ask(user("Hi"), tokens=1).prompt_tokens
    assert reply.prompt_tokens - plain == EFFORT_MARKS[given]
    assert any(note.code == "effort" for note in reply.notes) == (asked not in (given, "auto"))


@pytest.fixture(scope="module")
def with_levels(checkpoint, tmp_path_factory):
    """Its template lengthens the prompt by a number of tokens that tells the level, and fails on any other level."""
    folder = shutil.copytree(checkpoint("qwen2"), tmp_path_factory.mktemp("levels") / "model")
    marks = f"{{{{ '<|im_start|>' * {EFFORT_MARKS}[reasoning_effort | default('xhigh')] if enable_thinking else '' }}}}"
    (folder / "chat_template.jinja").write_text(marks + checkpoints.CHATML)
    with running(folder, gpus="cpu", kernels="off") as model:
        yield model


@pytest.mark.slow
def test_a_template_that_opens_a_think_block_makes_the_engines_text_reasoning(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("qwen2"), tmp_path / "thinker")
    switch = "{{ '<think>\\n' if enable_thinking else '<think>\\n\\n</think>\\n\\n' }}"
    (folder / "chat_template.jinja").write_text(checkpoints.CHATML + switch)
    with shardchat.load(folder, gpus="cpu", dtype="float32", max_new_tokens=8) as model:
        on, off = model.ask("Hi", thinking="on"), model.ask("Hi <think>")
    assert on.reasoning and (on.text, on.finish_reason) == ("", "length") and "still thinking" in on.notes[0]
    assert off.text and not off.reasoning


@pytest.mark.slow
def test_the_page_folds_reasoning_and_keeps_it(server, script, person):
    me, said = person(server.url), "ponder <b>this</b> ```</details>"
    me.page.get_by_role("tab", name="Generation").click()
    me.page.get_by_label("Thinking").check()
    me.send(said)
    live, stored = me.page.locator("#live .reasoning"), me.answers.locator(".reasoning")
    expect(live.locator("div")).to_have_text(f"They said: {said}")
    expect(live.locator("div")).to_be_hidden()
    live.locator("summary").click()
    script.finish.set()
    assert me.answer(1) == f"You said: {said}"
    expect(stored.locator("div")).to_be_visible()

    me.visit(me.page.url)
    expect(stored.locator("div")).to_have_text(f"They said: {said}")
    expect(stored.locator("div")).to_be_hidden()
    with me.page.expect_download() as download:
        me.from_menu("Export as JSON")
    exported = json.loads(download.value.path().read_text())["messages"][1]
    assert exported["reasoning"] == f"They said: {said}" and not {"text", "reasoning"} & set(exported["reply"])
    with me.page.expect_download() as download:
        me.from_menu("Export as Markdown")
    assert f"````text\nThey said: {said}\n````" in download.value.path().read_text()

    me.page.get_by_role("tab", name="Generation").click()
    expect(me.page.get_by_label("Thinking")).to_be_checked()
    me.page.get_by_label("Thinking").uncheck()
    me.button("Retry").click()
    expect(me.answers.locator(".versions")).to_contain_text("2/2")
    expect(stored).to_have_count(0)
    me.button("Previous version").click()
    expect(stored).to_have_count(1)
    me.ask("Next")
    assert [message.text for message in script.requests[-1].messages] == [said, f"You said: {said}", "Next"]
