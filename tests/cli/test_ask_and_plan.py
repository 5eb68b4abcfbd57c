"""`ask` and `plan`, through app.py."""

import json
import subprocess
import sys

import pytest

from cli import flags
from models.results import Shown
from models.settings import Settings
from tests.support import stock
from tests.support.checkpoints import full_size_qwen
from tests.support.harness import user
from tests.support.program import APP, EXACT, refused, run, run_json
from tests.support.stand_in import StandIn


def four_minutes(folder, files):
    ask = ["ask", "描述一下视频内容", "--attach", files["long"], "--model", folder, *EXACT, "--context", 2048]
    return [*ask, "--max-new-tokens", 8]


@pytest.mark.slow
def test_a_four_minute_video_is_answered_on_the_named_cards_and_no_others(checkpoint, files, rig):
    folder, cards = checkpoint("qwen2"), rig("8x48GiB")
    reply = run_json(*four_minutes(folder, files), "--gpus", "0,1,4,6", env=cards.env)
    [video], [report] = reply["media"], cards.reports()
    assert (video["kind"], video["timestamps"][0], video["timestamps"][-1]) == ("video", 0, 239.5)
    assert 0.6 * 2048 < reply["prompt_tokens"] < 2048
    assert set(report["cards"]) == {"0", "1", "4", "6"} and all(
        card["peak"] > 4096 for card in report["cards"].values()
    )
    assert (report["races"], report["early_frees"]) == (0, 0)
    expected = stock.answer(folder, [user(files["long"], "描述一下视频内容")], [Shown(**video)], 8)[1]
    assert reply["text"] == stock.text(folder, expected)


@pytest.mark.slow
def test_a_users_own_map_for_28_layers_answers_as_the_planned_one(checkpoint, files, rig, tmp_path):
    old = {"visual": 1, "model.embed_tokens": 1, **{f"model.layers.{n}": 0 for n in range(28)}}
    (tmp_path / "map.py").write_text(f"device_map = {old | {'model.norm': 0, 'model.rotary_emb': 0, 'lm_head': 0}}")
    ask, cards = four_minutes(checkpoint("qwen2-28"), files), rig("4x48GiB")
    spread, mapped = (run_json(*ask, *more, env=cards.env) for more in ([], ["--device-map", tmp_path / "map.py"]))
    assert mapped["text"] == spread["text"] and any("translated" in note for note in mapped["notes"])
    # Every card runs one small kernel when it is opened, so their memory tells which were used.
    working = [[gpu for gpu, card in report["cards"].items() if card["peak"] > 4096] for report in cards.reports()]
    assert working == [["0", "1", "2", "3"], ["0", "1"]]


@pytest.mark.parametrize(
    ("arguments", "mask"),
    [
        pytest.param(["plan"], "0,1,2,3,4", id="plan"),
        pytest.param(["--gpus", "0,1,2,3,4", "--port", "0"], None, id="serve", marks=pytest.mark.slow),
        pytest.param(["ask", "Hi"], "0,1,2,3,4", id="ask", marks=pytest.mark.slow),
    ],
)
def test_a_fifth_card_on_a_machine_with_four_is_a_clear_error(arguments, mask, checkpoint, rig, tmp_path):
    env = rig("4x48GiB").env | ({"CUDA_VISIBLE_DEVICES": mask} if mask else {})
    message = refused(*arguments, "--model", checkpoint("qwen2"), "--data-dir", tmp_path, env=env)
    assert "There is no GPU 4: this machine has 0,1,2,3" in message


def test_ask_prints_the_answer_alone_and_its_notes_on_standard_error(files):
    with StandIn() as server:
        env = {"SHARDCHAT_BACKEND": server.url, "SHARDCHAT_BACKEND_KEY": "secret"}
        result = run("ask", "What is this?", "--attach", files["clip"], "--verbose", env=env, here=True)
    assert (result.returncode, result.stdout) == (0, "Two words\n")
    assert "Note: Sampled 12 frames of 'clip.mp4'" in result.stderr


def test_routine_notes_are_kept_for_json_and_for_verbose(tmp_path):
    plan = ("plan", "--model", "Qwen/Qwen2-VL-7B-Instruct", "--cards", "2x8GiB")
    routine = "Vision features are cached"
    printed = run(*plan, here=True).stdout
    assert "Quantized to 8bit" in printed and routine not in printed
    assert routine in " ".join(run_json(*plan, here=True)["notes"])
    assert routine in run(*plan, env={"SHARDCHAT_VERBOSE": "1"}, here=True).stdout
    (tmp_path / "flags.toml").write_text("verbose = true")
    assert routine in run(*plan, "--config", tmp_path / "flags.toml", here=True).stdout


@pytest.mark.slow
def test_plan_looks_at_real_cards_by_their_own_numbers(checkpoint, rig):
    cards = rig("4x24GiB", free="24GiB,20GiB,24GiB,2GiB", capability=(7, 0))
    plan = run_json("plan", "--model", checkpoint("qwen2"), env=cards.env | {"CUDA_VISIBLE_DEVICES": "1,3"}, here=True)
    assert [(card["gpu"], card["free"] >> 30) for card in plan["cards"]] == [(1, 20), (3, 2)]
    assert set(plan["device_map"].values()) == {1, 3}
    assert plan["dtype"] == "float16" and any("no native bfloat16" in note for note in plan["notes"])


def test_plan_prints_a_table_and_refuses_with_status_2(tmp_path):
    folder = full_size_qwen(tmp_path / "Qwen2-VL-7B", "7B")
    table = run("plan", "--model", folder, "--cards", "24GiB,2x8GiB", here=True).stdout
    assert all(word in table for word in ("GPU 0", "GPU 2", "KV cache", "layers 0-", "32,768 tokens"))
    result = run("plan", "--model", folder, "--cards", "2x7.5GiB", "--quantize", "none", "--json", here=True)
    plan = json.loads(result.stdout)
    assert (result.returncode, plan["fits"]) == (2, False)
    assert "--quantize 8bit" in plan["notes"][0] and plan["notes"][0] in result.stderr


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--gpus", "0,x"], "--gpus"),
        (["--quantize", "3bit"], "--quantize"),
        (["--colour"], "--colour"),
        (["--reserve", "lots"], "512MiB"),
        (["--auth", "nopassword"], "USER:PASSWORD"),
        (["plan", "--cards", "many"], "2x8GiB"),
        (["plan", "--device-map", "nowhere.json"], "nowhere.json"),
        (["plan", "--cards", "8GiB", "--model", "./no/such/folder"], "./no/such/folder"),
        (["ask", "Hi", "--attach", "nowhere.mp4", "--model", "./none"], "nowhere.mp4"),
    ],
)
def test_a_mistake_is_a_short_message(arguments, said):
    message = refused(*arguments, here=True)
    assert said in message and len(message.splitlines()) == 1


@pytest.mark.parametrize(
    ("words", "command", "given"),
    [
        ("--system ask plan", "plan", {"system": "ask"}),
        ("--model plan", "serve", {"model": "plan"}),
        ("--json --system=ask --trust-remote-code plan", "plan", {"system": "ask", "trust_remote_code": True}),
        ("--attach doctor ask plan", "ask", {}),
    ],
)
def test_a_flags_value_is_not_taken_for_the_command(words, command, given):
    parsed = flags.parse(words.split())
    assert (parsed.command, flags.given(parsed, Settings)) == (command, given)


def test_a_number_may_be_written_as_it_is_printed():
    assert [Settings.parse({"context": text}).context for text in ("32,768", "32 768", "３２，７６８")] == [32768] * 3
    assert "--context" in refused("plan", "--context", "327,68", here=True)


def test_a_card_outside_cuda_visible_devices_is_an_error():
    assert "GPU 2 is hidden" in refused("plan", "--gpus", "2", env={"CUDA_VISIBLE_DEVICES": "0,1"}, here=True)


def test_an_unknown_kind_of_model_is_named(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "whisper"}')
    assert "'whisper', which is not supported" in refused("plan", "--cards", "8GiB", "--model", tmp_path, here=True)


@pytest.mark.parametrize("arguments", [["--help"], ["--wrong"], ["ask", "--help"]])
def test_help_imports_nothing_heavy(arguments):
    result = subprocess.run([sys.executable, "-X", "importtime", APP[1], *arguments], capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "pydantic" in imported and imported.isdisjoint({"torch", "gradio", "transformers", "numpy"})
