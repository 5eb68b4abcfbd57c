"""The server stays up: through lost memory, CUDA faults, and a worker that dies or hangs."""

import json
import shutil

import openai
import pytest
from safetensors.torch import load_file, save_file

from tests.program import EXACT, Server, asking, is_gone, refused, run, run_json, until
from tests.simulator import Rig

HELLO = asking("Hello")


@pytest.fixture(scope="module")
def served(checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    cards = Rig(folder / "rig", "8x24GiB")
    flags = ["--model", checkpoint("qwen2"), *EXACT, "--gpus", "4,5,6,7", "--hang-timeout", 6]
    with Server(folder, *flags, env=cards.env) as server:
        yield server, cards, server.text(HELLO)


@pytest.mark.xdist_group("faults")
def test_failure_d_the_request_after_an_out_of_memory_works(served):
    server, cards, expected = served
    worker = server.worker()
    cards.leave_free(6, 1)
    with pytest.raises(openai.InternalServerError, match="GPU 6 ran out of memory"):
        server.chat(asking("A long prompt. " * 200))
    cards.leave_free(6, 24 << 30)
    assert server.text(HELLO) == expected and server.worker() == worker
    assert all(card["work_seconds"] > 0 for card in cards.reports()[-1]["cards"].values())


@pytest.mark.xdist_group("faults")
@pytest.mark.parametrize(("trouble", "said"), [("fault", "illegal memory access"), ("kill", "ended"), ("hang", "hung")])
def test_the_worker_comes_back_by_itself(served, trouble, said):
    server, cards, expected = served
    worker, decoders = server.worker(), server.children("models.media.decoder")
    chunks = server.chat(HELLO, max_tokens=4000, stream=True)
    next(chunks)
    {"fault": cards.fault, "kill": worker.kill, "hang": worker.suspend}[trouble]()
    if trouble == "hang":
        server.wait_for("unresponsive")
    with pytest.raises(openai.APIError, match=said):
        list(chunks)
    assert server.health()["state"] == "restarting"
    assert server.text(HELLO) == expected, "a request that comes meanwhile waits for it"
    assert server.health()["state"] == "ready" and all(map(is_gone, [worker, *decoders]))


def test_idle_unloading_a_time_limit_and_a_killed_server(checkpoint, rig, tmp_path):
    flags = ["--model", checkpoint("qwen2"), *EXACT, "--idle-unload", 0.03, "--time-limit", 1, "--max-memory", "1GiB"]
    with Server(tmp_path, *flags, env=rig("2x24GiB").env) as server:
        server.wait_for("unloaded")
        assert not server.children("models.engine.worker")
        reply = server.chat(HELLO, max_tokens=4000)
        assert reply.choices[0].finish_reason == "length" and "time limit" in reply.notes[0]
        assert 0 < reply.usage.completion_tokens < 4000
        helpers = [server.worker(), *server.children("models.media.decoder")]
        server.process.kill()
        until(lambda: all(map(is_gone, helpers)), 20)


def test_a_forced_route_between_the_cards(checkpoint, rig):
    ask = ["ask", "Hello", "--model", checkpoint("qwen2"), *EXACT, "--max-new-tokens", 8, "--transfer"]
    cards = rig("2x24GiB", broken_peer=True)
    host = run_json(*ask, "host", env=cards.env)
    assert cards.reports()[-1]["peer_copies"] == 0
    direct = run_json(*ask, "direct", env=cards.env)
    assert direct["text"] != host["text"] and any("answers will be wrong" in note for note in direct["notes"])


def test_failure_c_doctor_names_broken_copies_and_a_mismatched_extension(rig, tmp_path):
    (tmp_path / "flash_attn.py").write_text("raise ImportError('flash_attn_2_cuda.so: undefined symbol: _ZN3c104cuda')")
    env = rig("3x24GiB", free="24GiB,24GiB,100MiB", broken_peer=True).env
    result = run("doctor", "--json", env=env | {"PYTHONPATH": f"{env['PYTHONPATH']}:{tmp_path}"})
    report = json.loads(result.stdout)
    assert (result.returncode, report["ok"], [card["gpu"] for card in report["cards"]]) == (1, False, [0, 1, 2])
    assert [(copy["direct"], copy["through_host"]) for copy in report["copies"]] == [(False, True)] * 6
    assert {e["name"]: e["status"] for e in report["extensions"]}.items() >= {
        "bitsandbytes": "ok",
        "flash-attn": "broken",
    }.items()
    for said, found in zip(("GPU 2 has only", "IOMMU", "undefined symbol"), report["problems"], strict=True):
        assert said in found["problem"] and found["remedy"]


def test_a_weight_missing_from_the_checkpoint_is_an_error(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("qwen2"), tmp_path / "model")
    weights = {name: w for name, w in load_file(folder / "model.safetensors").items() if "layers.3.mlp.up" not in name}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    assert "layers.3.mlp.up_proj.weight" in refused("ask", "Hi", "--model", folder, "--gpus", "cpu")


def test_a_checkpoints_own_code_runs_only_with_the_flag(checkpoint, tmp_path):
    folder, sign = shutil.copytree(checkpoint("qwen2"), tmp_path / "model"), tmp_path / "ran"
    code = f"open({str(sign)!r}, 'w').close()\n"
    code += "from transformers import Qwen2VLProcessor\nclass Own(Qwen2VLProcessor): pass\n"
    (folder / "own.py").write_text(code)
    config = json.loads((folder / "processor_config.json").read_text())
    (folder / "processor_config.json").write_text(json.dumps(config | {"auto_map": {"AutoProcessor": "own.Own"}}))
    ask = ["ask", "Hi", "--model", folder, "--gpus", "cpu", "--max-new-tokens", 1]
    env = {"SHARDCHAT_TRUST_REMOTE_CODE": "1", "HF_MODULES_CACHE": str(tmp_path / "modules")}
    run(*ask, env=env)
    assert not sign.exists()
    run_json(*ask, "--trust-remote-code", env=env)
    assert sign.exists()
