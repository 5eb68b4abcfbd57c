"""Where other servers depart from OpenAI's protocol. `test_real_servers.py` tries the programs themselves."""

import contextlib

import openai
import pytest

from models.serving.manager import make_backend
from tests.support import checkpoints
from tests.support.program import asking, part, run_json
from tests.support.scripted import InProcess
from tests.support.stand_in import StandIn
from tests.support.tools import ADOPT, NOTE, calls_of, streamed


@pytest.fixture
def before(tmp_path):
    """Gives our server and a stand-in behind it."""

    def start(**how):
        other = stack.enter_context(StandIn(**how))
        return stack.enter_context(InProcess(tmp_path, make_backend, backend=other.url, backend_key="secret")), other

    with contextlib.ExitStack() as stack:
        yield start


def test_ollama_is_told_not_to_think_and_is_fitted_to_its_least_context(before):
    ours, other = before(owner="library", context=None, models=("qwen3:8b",))
    reply = ours.chat(asking("word " * 2000), {"role": "assistant", "content": "So."}, asking("word " * 2000))
    assert other.streams[-1]["reasoning_effort"] == "none" and len(other.streams[-1]["messages"]) == 1
    assert "2 earlier messages" in reply.notes[0] and ours.client.models.list().data[0].max_model_len == 4096
    ours.chat(asking("Hi"), reasoning_effort="high")
    assert "reasoning_effort" not in other.streams[-1] and other.streams[-1]["temperature"] == 0.6


def test_any_server_that_reads_too_little_gets_a_note_and_one_system_message(before):
    ours, other = before()
    rules = [{"role": role, "content": role} for role in ("system", "developer")]
    assert "read only 5 tokens" in str(ours.chat(rules[0], asking("word " * 200), rules[1]).notes)
    assert [one["content"][:17] for one in other.streams[-1]["messages"]] == ["system\n\ndeveloper", "word " * 3 + "wo"]
    assert not ours.chat(asking("Hi")).notes


def test_llama_cpp_is_offered_the_named_tool_alone_and_keeps_its_logprobs(before):
    ours, other = before(owner="llamacpp")
    other.logprobs = "refuses with tools"
    with pytest.raises(openai.BadRequestError, match="logprobs"):
        ours.chat(asking("Hi"), tools=[NOTE], logprobs=True)
    assert ours.chat(asking("Hi"), logprobs=True).choices[0].logprobs.content
    pieces = [{"name": "note", "arguments": '{"text": '}, {"arguments": '"a"}'}]
    other.deltas = [{"tool_calls": [{"index": 0, "function": piece}]} for piece in pieces]
    reply = streamed(ours, asking("Hi"), tools=[ADOPT, NOTE], tool_choice=NOTE)
    assert calls_of(reply.choices[0]) == [("note", {"text": "a"})]
    assert (other.streams[-1]["tool_choice"], other.streams[-1]["tools"]) == ("required", [NOTE])


def test_a_vllm_that_distrusts_its_clients_gets_every_frame_as_a_picture(before, files):
    ours, other = before(owner="vllm", video="distrusts", context=32768)
    [shown] = ours.chat(asking("What?", part(files["clip"], "video"))).media
    sent = [one["type"] for one in other.streams[-1]["messages"][-1]["content"]]
    assert sent.count("image_url") == len(shown["timestamps"]) > 1 and "mm_processor_kwargs" not in other.streams[-1]


def test_a_thinking_model_on_vllm_is_given_a_closed_block(before):
    ours, other = before(owner="vllm", models=("Qwen/Qwen3-VL-8B-Thinking",))
    ours.chat(asking("Hi"), reasoning_effort="none")
    assert other.streams[-1]["messages"][-1]["content"].endswith("</think>\n\n")
    assert other.streams[-1]["continue_final_message"]


def test_vllms_plan_for_a_hybrid_counts_its_caches_and_limits_its_sequences(checkpoint, tmp_path):
    def plan(folder):
        return run_json("plan", "--backend", "vllm", "--model", folder, "--cards", "24GiB", here=True)

    hybrid, plain = plan(checkpoint("qwen3.5")), plan(checkpoint("qwen3"))
    assert hybrid["cards"][0]["kv_cache"] > plain["cards"][0]["kv_cache"] // 4 > 0
    assert "--max-num-seqs 32" in hybrid["command"] and "--mm-processor-kwargs" in hybrid["command"]
    assert "--reasoning-parser" not in plain["command"] and "--max-num-seqs" not in plain["command"]
    assert (
        "--reasoning-parser qwen3" in plan(checkpoints.qwen3(tmp_path, template=checkpoints.ALWAYS_THINKING))["command"]
    )
