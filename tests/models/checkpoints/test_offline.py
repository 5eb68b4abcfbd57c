"""Models without the hub: the cache, copies of it, `pull`, and a hub on loopback that fails or falls silent."""

import json
import shutil
import threading
from types import SimpleNamespace

import pytest
from filelock import FileLock
from playwright.sync_api import expect
from safetensors.torch import save_file
from torch import zeros

from models.backends import local
from models.checkpoints import disk, hub
from models.checkpoints.calls import Calls
from models.checkpoints.checkpoint import Checkpoint, fetch_all
from models.errors import UserError
from models.serving.manager import make_backend
from tests.support.comparing import assert_answers_as
from tests.support.harness import user
from tests.support.hub import Hub, commit_of
from tests.support.program import Server, refused, run, run_json, until
from tests.support.scripted import asked, reply_of

SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
NEEDED = {"config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors.index.json", *SHARDS}


def repository(folder, version=1):
    """Has the files of a model in two shards, beside others that loading does not read."""
    folder.mkdir(parents=True)
    for name in ("tokenizer.json", "tokenizer_config.json", "pytorch_model.bin", "model.fp16.safetensors", "demo.mp4"):
        (folder / name).write_text("{}")
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "version": version}))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": dict(enumerate(SHARDS))}))
    for name in SHARDS:
        save_file({name: zeros(1000 * version)}, folder / name)
    return folder


@pytest.fixture
def line(publish, monkeypatch, tmp_path):
    """Records the calls to the hub, which stays silent on any path that ends in `silent_on`."""
    line, usual = SimpleNamespace(publish=publish, calls=[], silent_on=None, speak=threading.Event()), Hub.do_GET

    def answer(handler):
        line.calls.append(handler.path)
        if line.silent_on is not None and handler.path.partition("?")[0].endswith(line.silent_on):
            line.speak.wait(60)
        usual(handler)

    for method in ("do_GET", "do_HEAD"):
        monkeypatch.setattr(Hub, method, answer)
    monkeypatch.setenv("MODELSCOPE_CACHE", str(tmp_path / "modelscope"))
    yield line
    line.speak.set()


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(hub, "ANSWER_SECONDS", 0.4)
    monkeypatch.setattr(hub, "STALL_SECONDS", 0.4)
    monkeypatch.setattr(hub.constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.4)


def pull(*arguments):
    return run_json("pull", *arguments, here=True)["models"]


def loaded(name, *arguments, **options):
    return fetch_all(Checkpoint.find(str(name), *arguments, **options), None, lambda _: None)[0]


def version(*arguments, **options):
    return json.loads((loaded(*arguments, **options) / "config.json").read_text())["version"]


def test_pull_alone_updates_and_takes_only_what_is_needed(line, tmp_path):
    line.publish(main=(old := repository(tmp_path / "old")), v1=old)
    assert "Downloading" in run("pull", "owner/model", here=True).stderr
    assert pull("owner/model", "--revision", "v1")[0]["commit"] == commit_of(old)
    line.publish(main=repository(tmp_path / "new", 2))
    line.calls.clear()
    assert {path.name for path in loaded("owner/model").iterdir()} == NEEDED
    assert [version("owner/model", revision) for revision in (None, "v1", commit_of(old))] == [1, 1, 1]
    assert line.calls == []
    pull("owner/model")
    assert [version("owner/model", revision) for revision in (None, "v1")] == [2, 1]
    assert "is a folder" in refused("pull", old, here=True)


def test_a_killed_downloads_pieces_are_removed_and_a_running_ones_are_not(line, tmp_path):
    line.publish(main=repository(tmp_path / "model"))
    pull("owner/model")
    folder = disk.cache_folder("owner/model")
    for name in ("dead.1a2b3c4d.incomplete", "live.5e6f7a8b.incomplete"):
        (folder / "blobs" / name).write_bytes(b"piece")
    with FileLock(folder.parent / ".locks" / folder.name / "live.lock"):
        loaded("owner/model")
    assert [file.name for file in folder.glob("blobs/*.incomplete")] == ["live.5e6f7a8b.incomplete"]


def test_a_stop_reaches_xets_own_threads():
    """Xet calls the progress bar from threads that pass over its exceptions, so its session has to be ended."""
    from huggingface_hub.utils._xet import get_xet_session

    calls, session, begun = Calls(60), get_xet_session(), threading.Event()

    def download():
        calls.bar("model.safetensors")(total=1)
        begun.set()
        until(lambda: get_xet_session() is not session)

    def stop():
        if begun.is_set():
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        calls.run([download], stop)
    assert get_xet_session() is not session


def test_a_commit_that_was_pulled_is_not_taken_for_the_main_branch(line, tmp_path):
    line.publish(v1=(old := repository(tmp_path / "old")), main=repository(tmp_path / "new", 2))
    pull("owner/model", "--revision", commit_of(old))
    assert version("owner/model") == 2


@pytest.mark.slow
@pytest.mark.parametrize("silent_on", ["", "tree", SHARDS[1]])
def test_a_silent_hub_is_given_up_and_the_old_commit_still_loads(silent_on, line, tmp_path, request):
    line.publish(main=repository(tmp_path / "old"))
    pull("owner/model")
    line.publish(main=(new := repository(tmp_path / "new", 2)))
    request.getfixturevalue("impatient")
    line.silent_on = f"tree/{commit_of(new)}" if silent_on == "tree" else silent_on
    said = refused("pull", "owner/model", here=True)
    assert "no answer" in said and "docs/offline.md" in said
    assert version("owner/model") == 1


@pytest.mark.parametrize("listed", [True, False])
@pytest.mark.parametrize("damage", [SHARDS[1], "tokenizer.json", "cut"])
def test_half_a_model_is_not_taken_for_whole(damage, listed, line, tmp_path):
    line.publish(main=(source := repository(tmp_path / "source")))
    snapshot = loaded("owner/model")
    if not listed:  # as an older client leaves it. Renamed, since the client remembers listings
        snapshot = snapshot.parent.parent.rename(disk.cache_folder("owner/other")) / "snapshots" / snapshot.name
        shutil.rmtree(snapshot.parent.parent / "trees")
    (snapshot / SHARDS[0]).write_bytes(b"cut") if damage == "cut" else (snapshot / damage).unlink()
    assert disk.models(None) == []
    folder = loaded("owner/model" if listed else "owner/other")
    assert all((folder / name).read_bytes() == (source / name).read_bytes() for name in NEEDED)


def test_the_free_space_is_checked_first(line, tmp_path, monkeypatch):
    line.publish(main=repository(tmp_path / "source"))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=5000))
    assert "of disk space" in refused("pull", "owner/model", here=True)
    assert not any(".safetensors" in call and "index" not in call for call in line.calls)


def test_copies_are_found_without_the_hub(line, tmp_path):
    line.publish(main=repository(tmp_path / "source"))
    cached, models = loaded("owner/model").parent.parent, tmp_path / "models"
    bare = shutil.ignore_patterns("refs", "blobs", "trees")
    copy = shutil.copytree(cached, models / "models--Org--Copy", ignore=bare)
    shutil.copytree(copy, disk.cache_folder("Org/Bare"))
    repository(models / "runs" / "mine", 2)
    repository(tmp_path / "modelscope/hub/models/qwen/Qwen2___5-Small", 3)
    (repository(models / "half") / SHARDS[0]).write_text("cut off")
    line.calls.clear()
    assert Checkpoint.find(str(copy)).name == "Copy"
    names = [copy, "Org/Copy", "Org/Bare", "runs/mine", "Qwen/Qwen2.5-Small"]
    assert [version(name, model_dir=str(models)) for name in names] == [1, 1, 1, 2, 3]
    assert disk.models(str(models)) == ["Org/Copy", "runs/mine", "Org/Bare", "owner/model", "qwen/Qwen2.5-Small"]
    assert line.calls == []
    assert "is not a folder" in refused("plan", "--model-dir", tmp_path / "absent", here=True)


@pytest.mark.slow
def test_a_pulled_adapter_and_its_base_plan_and_answer_without_a_call(line, checkpoint, tmp_path):
    from tests.support.adapters import TOKENS, answer_of, rewrite, train
    from tests.support.harness import running

    trained, question = train(base := checkpoint("text-llama"), tmp_path / "lora"), user("Why?")
    rewrite(tmp_path / "lora", base_model_name_or_path="owner/base", revision="first")
    line.publish(main=tmp_path / "lora", first=base)
    assert [one["model"] for one in pull("owner/lora")] == ["owner/lora", "owner/base"]
    line.calls.clear()
    assert run_json("plan", "--model", "owner/lora", "--cards", "8GiB", here=True)["fits"]
    with running("owner/lora", gpus="cpu") as model:
        reply = model.ask(question, tokens=TOKENS)
    assert reply.ids == answer_of(trained, base, question, reply)
    assert_answers_as(base, "owner/base", question, revision="first")
    assert line.calls == []


def test_the_old_model_answers_until_the_new_one_is_on_the_disk(line, start_manager, tmp_path, monkeypatch):
    monkeypatch.setattr(local, "WORKER", "tests.support.scripted_worker")
    manager = start_manager(make_backend, gpus="cpu")
    worker = reply_of(asked(manager, "Who are you?")).text
    (half := repository(tmp_path / "half") / SHARDS[0]).write_text("cut off")
    for absent, said in (("owner/absent", "no branch"), (half.parent, SHARDS[0])):
        with pytest.raises(UserError, match=said):
            manager.apply(manager.settings.replace(model=str(absent))).result()
    line.publish(main=repository(tmp_path / "source"))
    line.silent_on = SHARDS[1]
    switching = manager.apply(manager.settings.replace(model="owner/model"))
    until(lambda: manager.progress.stage == "download")
    assert (manager.state, reply_of(asked(manager, "Who are you?")).text) == ("ready", worker)
    line.speak.set()
    switching.result()
    assert reply_of(asked(manager, "Who are you?")).text != worker


@pytest.mark.slow
def test_the_panel_lists_what_is_on_the_disk(line, serve, person, checkpoint, tmp_path):
    shutil.copytree(checkpoint("qwen2-4"), tmp_path / "models" / "my-finetune")
    server = serve(model_dir=str(tmp_path / "models"))
    me = person(server.url)
    me.choose("Model", "my-finetune (on disk)")
    me.page.get_by_label("Model", exact=True).click()
    me.page.get_by_label("Model", exact=True).blur()  # which must not make the label the value
    me.button("Apply").click()
    expect(me.page.locator("#outcome")).to_have_text("Applied.")
    assert server.health()["model"] == "my-finetune"


@pytest.mark.slow
def test_vllm_is_given_the_folder_and_no_way_to_the_hub(line, checkpoint, tmp_path):
    line.publish(main=checkpoint("qwen2"))
    [pulled], program = pull("owner/model"), tmp_path / "vllm"
    program.write_text(f'#!/bin/sh\necho "$HF_HUB_OFFLINE $*" > {tmp_path}/started\n')
    program.chmod(0o755)
    line.calls.clear()
    flags = ["--backend", "vllm", "--vllm", program, "--gpus", "cpu", "--context", 256]
    assert "vLLM ended" in refused("ask", "Hi", "--model", "owner/model", *flags, here=True)
    started = (tmp_path / "started").read_text()
    assert started.startswith(f"1 serve {pulled['folder']} ") and "--served-model-name owner/model" in started
    assert line.calls == []


@pytest.mark.slow
def test_a_server_with_only_a_folder_of_models_stays_up_and_offers_them(person, checkpoint, tmp_path):
    shutil.copytree(checkpoint("qwen2-4"), tmp_path / "models" / "my-finetune")
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "empty")}
    with Server(tmp_path, "--model-dir", tmp_path / "models", "--gpus", "cpu", env=offline, wait=False) as server:
        until(lambda: "No model is loaded" in server.log)
        me = person(server.url)
        expect(me.page.locator("#panel-notes")).to_contain_text("Choose one in the settings: my-finetune.")
        me.choose("Model", "my-finetune (on disk)")
        me.button("Apply").click()
        expect(me.page.locator("#outcome")).to_have_text("Applied.")
