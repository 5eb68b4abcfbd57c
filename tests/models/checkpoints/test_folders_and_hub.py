"""Folders as training tools leave them, and repositories on a hub."""

import io
import json
import shutil

import huggingface_hub as hub
import pytest

from models.checkpoints.checkpoint import Checkpoint
from models.errors import UserError
from tests.support import stock
from tests.support.checkpoints import CORPUS, changed, edit_config
from tests.support.comparing import assert_answers_as
from tests.support.harness import running, user
from tests.support.hub import commit_of
from tests.support.program import refused, run_json


def without(source, folder, *patterns):
    return shutil.copytree(source, folder, ignore=shutil.ignore_patterns(*patterns))


def test_the_chat_template_may_be_in_the_tokenizers_config_alone(checkpoint, files, tmp_path):
    folder = without(twin := checkpoint("qwen2-4"), tmp_path / "tuned", "chat_template.*")
    config = json.loads((folder / "tokenizer_config.json").read_text())
    config["chat_template"] = (twin / "chat_template.jinja").read_text()
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    assert_answers_as(twin, folder, user(files["photo"], "What is this?"))


@pytest.mark.parametrize(
    "lacking", [("token*", "*processor*", "chat_*"), pytest.param(("*processor*",), marks=pytest.mark.slow)]
)
def test_the_base_model_supplies_what_training_left_out(lacking, checkpoint, files, tmp_path):
    folder = without(twin := checkpoint("qwen2-4"), tmp_path / "checkpoint-500", *lacking)
    with pytest.raises(UserError, match="--base-model"):
        running(folder, gpus="cpu")
    base = without(twin, tmp_path / "base", "*.safetensors")
    assert_answers_as(twin, folder, user(files["photo"], "What is this?"), base_model=str(base))


def test_weights_may_keep_the_prefix_of_a_training_wrapper(checkpoint, files, tmp_path):
    def wrap(weights):
        weights.update({f"_orig_mod.module.{name}": weights.pop(name) for name in list(weights)})

    folder = changed(twin := checkpoint("qwen2-4"), tmp_path / "compiled", wrap)
    assert_answers_as(twin, folder, user(files["photo"], "What is this?"))


@pytest.mark.slow
def test_a_llama_may_have_only_sentencepieces_file(checkpoint, files, tmp_path):
    import sentencepiece

    folder, trained = without(checkpoint("ziya"), tmp_path / "ziya", "tokenizer*"), io.BytesIO()
    options = {"model_type": "bpe", "vocab_size": 400, "byte_fallback": True, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS.splitlines()), model_writer=trained, **options
    )
    (folder / "language/tokenizer.model").write_bytes(trained.getvalue())
    (folder / "language/tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    with running(folder, gpus="cpu") as model:
        assert model.ask(user(files["photo"], "What is this?"), tokens=2).completion_tokens == 2
    pieces = sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue())
    assert model.engine.family.tokenize("The lazy dog") == pieces.encode("The lazy dog")


@pytest.mark.slow
def test_instructblip_stops_where_stock_does_and_at_its_tokenizers_end(checkpoint, files, tmp_path):
    folder, question = without(checkpoint("instructblip"), tmp_path / "vicuna"), user(files["photo"], "What is this?")
    with running(folder, gpus="cpu") as model:
        written = model.ask(question, tokens=3).ids
    edit_config(folder, lambda config: config["text_config"].update(eos_token_id=written[-1], pad_token_id=-1))
    with running(folder, gpus="cpu") as model:
        reply = model.ask(question, tokens=8)
    assert reply.finish_reason == "stop"
    assert reply.completion_tokens == len(stock.answer(folder, [question], reply.media, 8)[1]) <= 3
    assert model.engine.eos_ids == {written[-1], model.engine.family.tokenizer.eos_token_id}


def test_gguf_files_and_folders_get_a_command_for_llama_cpp(tmp_path):
    for name in ("model-Q4_K_M.gguf", "mmproj-F16.gguf", "sha256-0123"):
        (tmp_path / name).write_bytes(b"GGUF\x03\0\0\0")
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    said = refused("plan", "--model", tmp_path, "--cards", "8GiB", here=True)
    assert f"llama-server -m {tmp_path}/model-Q4_K_M.gguf --mmproj {tmp_path}/mmproj-F16.gguf" in said
    assert "--backend http" in refused("plan", "--model", tmp_path / "sha256-0123", "--cards", "8GiB", here=True)


def test_config_and_weights_come_from_one_commit_and_load_offline(publish, checkpoint, monkeypatch):
    old, new = checkpoint("text-llama"), checkpoint("qwen2-4")
    publish(main=old, v1=old)
    found = Checkpoint.find("owner/model")
    publish(main=new)
    assert (found.fetch(lambda _: None) / "model.safetensors").read_bytes() == (old / "model.safetensors").read_bytes()
    plan = ["plan", "--model", "owner/model", "--cards", "8GiB", "--revision"]
    assert f"Revision v1 is commit {commit_of(old)}." in run_json(*plan, "v1", here=True)["notes"]
    assert "--revision v1" in run_json(*plan, "v1", "--backend", "vllm", here=True)["command"]
    assert "no branch, tag or commit 'v2'" in refused(*plan, "v2", here=True)
    monkeypatch.setattr(hub.constants, "HF_HUB_OFFLINE", True)
    for revision in (None, "v1", commit_of(old)):
        assert_answers_as(old, "owner/model", user("Why?"), revision=revision)


@pytest.mark.slow
def test_an_adapter_on_the_hub_finds_its_base_there_and_loads_offline(publish, checkpoint, tmp_path, monkeypatch):
    from tests.support.adapters import TOKENS, answer_of, rewrite, train

    trained, question = train(base := checkpoint("text-llama"), tmp_path / "lora"), user("Why?")
    rewrite(tmp_path / "lora", base_model_name_or_path="owner/base", revision="first")
    publish(main=tmp_path / "lora", first=base)
    for is_offline in (False, True):
        monkeypatch.setattr(hub.constants, "HF_HUB_OFFLINE", is_offline)
        with running("owner/lora", gpus="cpu") as model:
            reply = model.ask(question, tokens=TOKENS)
        assert reply.ids == answer_of(trained, base, question, reply)


@pytest.mark.parametrize("beside", ["README.md", "config.json"])
def test_a_gguf_repository_gets_a_command_for_llama_cpp(beside, publish, tmp_path):
    (folder := tmp_path / "repository").mkdir()
    for name in ("model-Q8_0.gguf", beside):
        (folder / name).write_text("{}")
    publish(main=folder)
    assert "llama-server -hf owner/small" in refused("plan", "--model", "owner/small", "--cards", "8GiB", here=True)
