"""A setting is checked where it is saved, and nothing that is asked for is changed in silence."""

import json
import shlex

import pytest

from cli import flags
from cli import serve as serve_command
from models.checkpoints.hub import NotFetchedError
from models.errors import UserError
from models.hardware.cards import imagined
from models.planning import make_plan
from models.settings import Settings
from tests.support.program import asking
from tests.support.tab import Tab
from webapp.page import plan_view, saved_settings
from webapp.store.history import preferences_row

OWNER = "browser:" + "a" * 32
SPACE = {"lock_settings": True, "max_new_tokens": 256, "max_frames": 8}


def test_what_a_question_would_refuse_is_not_saved(serve, script):
    refused = [
        ("temperature", 5, "“Temperature”"),
        ("top_p", 0, "“Top-p”"),
        ("seed", "many", "“Seed”"),
        ("fps", "nan", "“Frames a second”"),
        ("max_new_tokens", "5,000", "limits “Longest answer” to 256"),
        ("max_frames", "9", "limits “Most frames” to 8"),
        ("speech", "on", "limits “Speech”"),
    ]
    with Tab(serve(**SPACE)) as tab:
        for name, typed, reason in refused:
            assert reason in tab.refused("prefer", target=name, generation={name: typed})
            assert reason in tab.refused("send", text="Hi", generation={name: typed})
        tab.ask("Hi")
        tab.ask("Hi", generation={"max_new_tokens": "", "max_frames": ""})
    assert [(one.generation.max_new_tokens, one.generation.max_frames) for one in script.requests] == [(256, 8)] * 2


def test_a_bad_setting_that_an_earlier_release_saved_is_passed_over(serve, script):
    server = serve()
    with server.state.saved.history.change_settings(preferences_row(OWNER)) as saved:
        saved |= {"temperature": 5, "seed": "7"}
    with Tab(server) as tab:
        tab.ask("Hi")
    assert (script.requests[-1].generation.temperature, script.requests[-1].generation.seed) == (0, 7)
    [note] = saved_settings.preferences(server.state, OWNER)[1]
    assert "passed over" in note and "--temperature" in note


def test_an_emptied_setting_is_automatic_whatever_the_default(serve, script):
    server = serve(max_new_tokens=77, seed=3, top_p=0.5)
    emptied = {"max_new_tokens": " ", "seed": "", "top_p": None}
    assert saved_settings.as_typed(server.state.manager.settings, emptied).generation == Settings().generation
    with Tab(server) as tab:
        for name in emptied:
            tab.act("prefer", target=name, generation=emptied)
        tab.ask("Hi")
    used = script.requests[-1].generation
    assert (used.max_new_tokens, used.seed, used.top_p) == (1024, None, 1)


def test_the_api_says_what_a_locked_server_lowered(serve, script):
    server = serve(**SPACE)

    def notes(**options):
        response = server.http.post("/v1/chat/completions", json={"messages": [asking("Hi")], **options})
        return response.json()["note_details"]

    assert notes() == notes(max_tokens=256) == []
    assert [note["code"] for note in notes(max_tokens=5000)] == ["over_limit"]
    assert script.requests[-1].generation.max_new_tokens == 256


@pytest.mark.parametrize("placement", ["auto", "manual"])
def test_the_exported_command_takes_the_exported_map(placement, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings, cards = Settings(model="Qwen/Qwen2-VL-7B-Instruct"), imagined("2x8GiB")
    plan = make_plan(settings, cards)[1]
    (tmp_path / "device_map.json").write_text(json.dumps(plan.device_map))
    command = shlex.split(plan_view.command_line(plan, settings.replace(placement=placement), {}))[1:]
    given = flags.given(flags.parse([*command, "--device-map", "device_map.json"]), Settings)
    again = make_plan(Settings.parse(given), cards)[1]
    assert again.fits and again.device_map == plan.device_map


def test_without_the_hub_the_models_on_the_disk_are_offered(serve, checkpoint):
    state, missing = serve().state, NotFetchedError("The hub is out of reach.")
    settings = Settings(model_dir=checkpoint("qwen2").parent, gpus="0,1", max_queue=4)
    serve_command._recover(state, missing, settings, settings)
    assert "qwen2" in state.start_notes[-1]
    for mistaken, error in ((settings.replace(model="a/typo"), missing), (settings, UserError("There is no GPU 1."))):
        with pytest.raises(UserError):
            serve_command._recover(state, error, mistaken, mistaken)
