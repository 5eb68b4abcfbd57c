"""--backend vllm: the layouts, and the supervision of a child server. scripts/check_vllm.py asks vLLM itself."""

import contextlib
import json
import sys

import openai
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from models.backends.base import most_requests
from models.checkpoints.checkpoint import Checkpoint
from models.conversation import Request
from models.errors import UserError
from models.families import family_of
from models.families.footprint import measure
from models.hardware.cards import Card, imagined
from models.placement.vllm import plan_for_vllm
from models.planning import make_plan
from models.serving.manager import Manager
from models.settings import Settings
from tests.support.harness import user
from tests.support.program import APP, ROOT, Server, asking, is_gone, part, refused, run_json, until

QWEN_4B, QWEN_7B = "Qwen/Qwen1.5-4B-Chat", "Qwen/Qwen2-VL-7B-Instruct"
FAMILIES = [family_of(Checkpoint.outline(name)) for name in (QWEN_4B, QWEN_7B, "Qwen/Qwen3-VL-2B-Instruct")]
# In vLLM's place, our own server on the CPU: it takes a key and video_url, and has a worker process of its own.
PROGRAM = """#!{python}
import json, os, sys
json.dump([sys.argv[1:], dict(os.environ)], open({record!r}, "w"))
if os.path.exists({record!r} + ".fail"):
    sys.exit("ValueError: No available memory for the cache blocks.\\nRuntimeError: Engine core initialization failed.")
os.environ.pop("SIMULATED_CARDS", None)
port, key = sys.argv[sys.argv.index("--port") + 1], os.environ["VLLM_API_KEY"]
flags = ["--model", sys.argv[2], "--gpus", "cpu", "--port", port, "--api-key=" + key, "--no-history"]
os.execv({python!r}, {app!r} + flags)
"""
# Or the stand-in, which is quick to start.
STAND_IN = """#!{python}
import os, sys, time
sys.path.insert(0, {root!r})
from tests.support.stand_in import StandIn
last = dict(zip(sys.argv, sys.argv[1:]))
name, context, port = last["--served-model-name"], int(last["--max-model-len"]), int(last["--port"])
StandIn(models=[name], owner="vllm", context=context, port=port, key=os.environ["VLLM_API_KEY"])
time.sleep(120)
"""


def plan(model, cards, **options):
    return make_plan(Settings(model=model, backend="vllm", **options), imagined(cards))[1].summary().to_json()


def test_twenty_heads_on_eight_cards_get_a_valid_layout():
    found = run_json("plan", "--backend", "vllm", "--model", QWEN_4B, "--cards", "8x24GiB", here=True)
    assert (found["tensor_parallel"], found["pipeline_parallel"]) == (4, 2) and "device_map" not in found
    assert f"vllm serve {QWEN_4B} --host 127.0.0.1" in found["command"] and "NCCL" not in found["command"]


def test_unequal_cards_get_unequal_stages_and_like_ones_share_a_stage():
    found = plan(QWEN_7B, "10GiB,24GiB,10GiB,24GiB")
    first, second = found["stages"]
    assert found["tensor_parallel"] == 2 and first > 2 * second
    assert f"CUDA_VISIBLE_DEVICES=1,3,0,2 VLLM_PP_LAYER_PARTITION={first},{second} " in found["command"]


def test_cards_that_corrupt_copies_get_a_pipeline_and_the_switches(rig):
    found = run_json(
        "plan", "--backend", "vllm", "--model", QWEN_7B, env=rig("4x24GiB", broken_peer=True).env, here=True
    )
    assert (found["tensor_parallel"], found["pipeline_parallel"]) == (1, 4)
    assert "NCCL_P2P_DISABLE=1" in found["command"] and "--disable-custom-all-reduce" in found["command"]


def test_a_tower_that_cannot_be_cut_is_copied_and_a_model_without_a_pipeline_leaves_cards_aloud():
    assert "--mm-encoder-tp-mode data" in plan("Qwen/Qwen2.5-VL-3B-Instruct", "8x24GiB")["command"]
    found = plan("HuggingFaceTB/SmolVLM2-256M-Video-Instruct", "2x8GiB")
    assert len(found["cards"]) == 1 and any("Left unused" in note for note in found["notes"])


def test_a_command_for_each_machine():
    found = plan("Qwen/Qwen2-VL-72B-Instruct", "4x24GiB", nodes=2, master_addr="head")
    assert (found["fits"], found["tensor_parallel"], found["pipeline_parallel"]) == (True, 4, 2)
    for rank, command in enumerate(found["commands"]):
        assert f"--nnodes 2 --node-rank {rank} --master-addr head" in command and "VLLM_HOST_IP" not in command
        assert ("--headless" in command) == bool(rank)


def test_vllm_batches_and_captures_as_it_likes_unless_the_user_says_otherwise():
    usual, told = (plan(QWEN_7B, "24GiB", **flags)["command"] for flags in ({}, {"max_batch": 4, "graphs": "off"}))
    for flag in ("--max-num-seqs", "--enforce-eager"):
        assert flag in told and flag not in usual
    assert "--max-num-seqs 4 " in told
    admitted = [{}, {"max_batch": 4}, {"vllm_args": "--max-num-seqs=2000"}]
    assert [most_requests(Settings(backend="vllm", max_queue=1, **flags)) for flags in admitted] == [1025, 5, 2001]


def test_the_name_and_the_context_are_those_that_vllm_really_runs_with(environment, checkpoint):
    (environment / "bin/vllm").write_text(STAND_IN.format(python=sys.executable, root=str(ROOT)))
    flags = {"vllm": str(environment), "vllm_args": "--max-model-len 256 --served-model-name mine"}
    options = Settings(model=str(checkpoint("qwen2")), backend="vllm", gpus="cpu", context=2048, **flags)
    with contextlib.closing(Manager(options)) as manager:
        manager.apply(options).result(60)
        assert (manager.model, manager.backend.plan.shape.context) == ("mine", 256)
        assert "context of 256 tokens, in place of the planned 2,048" in manager.backend.notes[-1]
        assert list(manager.submit(Request((user("Hi"),))))[-1].text == "Two words"


def test_what_vllm_cannot_do_is_refused():
    assert not plan("Qwen/Qwen2-VL-72B-Instruct", "2x24GiB")["fits"]
    for model, options, said in (
        ("Salesforce/blip2-flan-t5-xl", {}, "--backend local"),
        (QWEN_7B, {"quantize": "8bit"}, "AWQ or GPTQ"),
    ):
        with pytest.raises(UserError, match=said):
            plan(model, "2x24GiB", **options)
    assert "no vLLM program at 'nowhere'" in refused("ask", "Hi", "--backend", "vllm", "--vllm", "./nowhere", here=True)


@settings(max_examples=40)
@given(st.sampled_from(FAMILIES), st.lists(st.sampled_from([8, 12, 24, 48]), min_size=1, max_size=8), st.booleans())
def test_every_layout_is_valid_and_uses_every_card(family, sizes, has_peers):
    cards = [Card(gpu, size << 30, size << 30, has_peers=has_peers) for gpu, size in enumerate(sizes)]
    found, text = (
        plan_for_vllm(measure(family, "bfloat16", kernels=False, for_vllm=True), cards, Settings()),
        family.text,
    )
    assert found.tensor * len(found.stages) == len(cards) and text.num_attention_heads % found.tensor == 0
    assert text.num_key_value_heads % found.tensor == 0 or found.tensor % text.num_key_value_heads == 0
    assert sum(found.stages) == text.num_hidden_layers and min(found.stages) > 0
    assert found.stages[0] >= family.feature_depth - 1
    assert not found.fits or all(share.planned < share.card.free for share in found.shares)


@pytest.fixture
def environment(tmp_path):
    program = tmp_path / "other environment/bin/vllm"
    program.parent.mkdir(parents=True)
    program.write_text(PROGRAM.format(python=sys.executable, record=str(tmp_path / "record"), app=APP))
    program.chmod(0o755)
    return program.parent.parent


def test_the_cause_of_a_failed_start_is_passed_on(environment, checkpoint, tmp_path):
    (tmp_path / "record.fail").touch()
    flags = ["--backend", "vllm", "--vllm", environment, "--model", checkpoint("qwen2"), "--gpus", "cpu"]
    assert "status 1 (ValueError: No available memory for the cache blocks)." in refused("ask", "Hi", *flags, here=True)


@pytest.mark.slow
def test_the_child_is_restarted_and_ends_with_us(environment, checkpoint, files, rig, tmp_path):
    flags = ["--backend", "vllm", "--vllm", environment, "--model", checkpoint("qwen2"), "--hang-timeout", 4]

    def family():
        [guardian] = server.children("models.backends.guardian")
        return guardian.children()[0], guardian.children(recursive=True)

    with Server(tmp_path, *flags, env=rig("2x24GiB").env) as server:
        arguments, variables = json.loads((tmp_path / "record").read_text())
        assert arguments[arguments.index("--tensor-parallel-size") + 1] == "2"
        assert (variables["CUDA_VISIBLE_DEVICES"], variables["VLLM_HOST_IP"]) == ("0,1", "127.0.0.1")
        question = asking("What happens?", part(files["clip"], "video"))
        answer = server.text(question)
        for restarts, trouble in enumerate((psutil.Process.kill, psutil.Process.suspend), start=1):
            child, everyone = family()
            with server.chat(asking("Hi"), max_tokens=4000, stream=True) as stream:
                next(stream)
                trouble(child)
                with pytest.raises(openai.APIError, match="vLLM"):
                    list(stream)
            until(lambda count=restarts: server.health()["restarts"] == count)
            server.wait_for("ready")
            assert all(map(is_gone, everyone)) and server.text(question) == answer
        _, everyone = family()
        server.process.kill()
        until(lambda: all(map(is_gone, everyone)), 30)
