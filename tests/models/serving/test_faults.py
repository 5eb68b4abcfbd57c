"""The server stays up: through lost memory, CUDA faults, and a worker that dies or hangs."""

import json
import shutil
import time

import openai
import pytest
import transformers.dynamic_module_utils

from cli import flags
from models.hardware import diagnosis, gpus
from models.settings import Settings
from tests.support import clips, stock
from tests.support.harness import running, user
from tests.support.program import EXACT, Server, asking, is_gone, part, run, until

HELLO = asking("Hello")


def test_after_a_card_runs_out_of_memory_the_next_request_works_on_every_card(served):
    worker, expected = served.worker(), served.text(HELLO)
    served.cards.leave_free(6, 1)
    try:
        with pytest.raises(openai.InternalServerError, match="GPU 6 ran out of memory"):
            served.chat(asking("A long prompt. " * 200))
    finally:
        served.cards.leave_free(6, 24 << 30)
    assert served.text(HELLO) == expected and served.worker() == worker

    def work():
        time.sleep(0.5)  # a report is written four times a second
        return {gpu: card["work_seconds"] for gpu, card in served.cards.reports()[-1]["cards"].items()}

    before, _, after = work(), served.text(HELLO), work()
    assert [gpu for gpu in after if after[gpu] > before[gpu]] == ["4", "5", "6", "7"]


@pytest.mark.parametrize(
    ("trouble", "said"),
    [
        ("fault", "illegal memory access"),
        pytest.param("kill", "ended", marks=pytest.mark.slow),
        pytest.param("hang", "hung", marks=pytest.mark.slow),
    ],
)
def test_the_worker_comes_back_by_itself(served, trouble, said, tmp_path):
    worker, expected = served.worker(), served.text(HELLO)
    served.chat(asking("?", part(clips.photo(tmp_path / "new.png", seed=len(said)))))
    decoders = worker.children()
    assert decoders
    chunks = served.chat(HELLO, max_tokens=4000, stream=True)
    next(chunks)
    {"fault": served.cards.fault, "kill": worker.kill, "hang": worker.suspend}[trouble]()
    if trouble == "hang":
        served.wait_for("unresponsive")
    with pytest.raises(openai.APIError, match=said):
        list(chunks)
    assert served.health()["state"] == "restarting"
    assert served.text(HELLO) == expected, "a request that comes meanwhile waits for it"
    assert served.health()["state"] == "ready" and all(map(is_gone, [worker, *decoders]))


@pytest.mark.slow
def test_idle_unloading_a_time_limit_and_a_killed_server(checkpoint, rig, tmp_path):
    flags = ["--model", checkpoint("qwen2"), *EXACT, "--idle-unload", 0.03, "--time-limit", 1, "--max-memory", "1GiB"]
    with Server(tmp_path, *flags, env=rig("2x24GiB").env) as server:
        server.wait_for("unloaded")
        assert not server.children("models.engine.worker")
        reply = server.chat(HELLO, max_tokens=4000)
        assert reply.choices[0].finish_reason == "length" and "time limit" in reply.notes[0]
        assert 0 < reply.usage.completion_tokens < 4000
        helpers = [server.worker(), *server.children("models.media.decode.decoder")]
        assert len(helpers) > 1
        server.process.kill()
        until(lambda: all(map(is_gone, helpers)), 20)


def test_a_forced_route_between_the_cards(checkpoint, rig):
    answers, copies = {}, {}
    for route in ("host", "direct"):
        machine = rig("2x24GiB", broken_peer=True).attach()
        with running(checkpoint("qwen2-4"), transfer=route) as model:
            answers[route], copies[route] = model.ask(user("Hello"), tokens=8).ids, machine.peer_copies
    assert answers["host"] == stock.answer(checkpoint("qwen2-4"), [user("Hello")], [], 8)[1] != answers["direct"]
    assert copies["host"] == 0 and any("answers will be wrong" in note for note in model.plan.notes)


@pytest.mark.slow
def test_doctor_names_broken_copies_and_a_mismatched_extension(rig, tmp_path):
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


TORCHVISIONS = {  # what importing it does, and what doctor is to make of that
    "import time; time.sleep(60)": "untested",
    "import os; os.kill(os.getpid(), 9)": "untested",
    "raise RuntimeError('CUDA error: out of memory')": "untested",
    "import os; os.abort()": "broken",
}


@pytest.mark.parametrize(
    "code", [pytest.param(code, marks=[pytest.mark.slow] if "CUDA" in code else []) for code in TORCHVISIONS]
)
def test_doctor_does_not_take_a_busy_machine_for_a_broken_package(code, tmp_path, monkeypatch):
    (tmp_path / "quick_checkup.py").write_text(
        "def hardware(gpus): return {'cards': [], 'copies': [], 'chain': True, 'cuda': '13.0'}\n"
        f"def extension(module):\n    try: exec({code!r})\n"
        "    except RuntimeError as error:\n        from models.engine.checkup import _fault\n        _fault(error)\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(gpus, "CHECKUP", "quick_checkup")
    monkeypatch.setattr(gpus, "SURVEY_SECONDS", 1.5 if "sleep" in code else 180)
    monkeypatch.setattr(diagnosis, "EXTENSIONS", {"torchvision": ("torchvision", "")})
    report = json.loads(run("doctor", "--json", "--gpus", "cpu", here=True).stdout)
    [extension], [problem] = report["extensions"], report["problems"]
    assert extension["status"] == TORCHVISIONS[code]
    assert ("install" in problem["remedy"]) == (extension["status"] == "broken")


def test_a_test_that_gets_little_of_a_core_is_waited_for(tmp_path, monkeypatch):
    (tmp_path / "starved.py").write_text(
        "import time\n"
        "def work():\n"
        "    for _ in range(12):\n"
        "        until = time.process_time() + 0.02\n"
        "        while time.process_time() < until: pass\n"
        "        time.sleep(0.2)\n"
        "    return 'done'\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(gpus, "SURVEY_SECONDS", 2)
    assert gpus.inquire("starved", "work", env={}) == "done"


def test_a_checkpoints_own_code_runs_only_with_the_flag(checkpoint, tmp_path, monkeypatch):
    folder, sign = shutil.copytree(checkpoint("qwen2"), tmp_path / "model"), tmp_path / "ran"
    code = f"open({str(sign)!r}, 'w').close()\n"
    code += "from transformers import Qwen2VLProcessor\nclass Own(Qwen2VLProcessor): pass\n"
    (folder / "own.py").write_text(code)
    config = json.loads((folder / "processor_config.json").read_text())
    (folder / "processor_config.json").write_text(json.dumps(config | {"auto_map": {"AutoProcessor": "own.Own"}}))
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setenv("SHARDCHAT_TRUST_REMOTE_CODE", "1")
    for words, runs in (([], False), (["--trust-remote-code"], True)):
        given = flags.given(flags.parse(["ask", "Hi", "--gpus", "cpu", *words]), Settings)
        with running(folder, **given) as model:
            assert model.ask(user("Hi"), tokens=1).completion_tokens == 1
        assert sign.exists() == runs
