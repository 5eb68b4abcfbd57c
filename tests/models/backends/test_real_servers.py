"""Ollama, llama.cpp and vLLM themselves, on loopback, with small real models. docs/backends.md says how to get them."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import openai
import pytest
from gradio import media
from huggingface_hub import snapshot_download

from models.serving.manager import make_backend
from tests.support import clips
from tests.support.program import SMOLLM, SMOLVLM, asking, free_port, part, refused, run_json, until
from tests.support.scripted import InProcess
from tests.support.tools import ADOPT, NOTE, Animal, calls_of, streamed

pytestmark = pytest.mark.slow
NAMED = {"tools": [NOTE, ADOPT], "tool_choice": {"type": "function", "function": {"name": "adopt"}}, "max_tokens": 200}
LONG = "The quick brown fox jumps over the lazy dog, and then it rests. " * 400  # about 6,000 tokens


def program(name):
    return shutil.which(name) or pytest.skip(f"{name} is not on the PATH. conda-forge has it.")


def weights(model):
    return snapshot_download(model, allow_patterns=["*.json", "*.txt", "model.safetensors"])


def in_few_tiles(folder, edge):
    """SmolVLM2, set to cut a picture into fewer tiles. In its usual 17, one takes minutes on two cores."""
    source = Path(shutil.copytree(weights(SMOLVLM), folder / "weights"))
    settings = json.loads((path := source / "preprocessor_config.json").read_text())
    path.write_text(json.dumps(settings | {"size": {"longest_edge": edge}}))
    return source


@contextlib.contextmanager
def serving(command, url, folder, **env):
    def is_up():
        assert process.poll() is None, (folder / "log").read_text()[-2000:]
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(f"{url}/v1/models", trust_env=False).is_success

    with (folder / "log").open("w") as log:
        process = subprocess.Popen([*map(str, command)], stdout=log, stderr=log, env=os.environ | env)
    try:
        until(is_up)
        yield
    finally:
        process.terminate()
        process.wait(30)


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    path, folder, host = program("ollama"), tmp_path_factory.mktemp("ollama"), f"127.0.0.1:{free_port()}"
    env = {"HOME": str(folder), "OLLAMA_HOST": host, "OLLAMA_NO_CLOUD": "1", "OLLAMA_CONTEXT_LENGTH": "1024"}
    turns = "{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}<|im_end|>\n{{ end }}<|im_start|>assistant\n"
    source = shutil.copytree(weights(SMOLLM), folder / "weights")  # Ollama follows no links
    (folder / "Modelfile").write_text(f'FROM {source}\nTEMPLATE """{turns}"""\n')
    with serving([path, "serve"], f"http://{host}", folder, **env):
        create = [path, "create", "smol", "-f", folder / "Modelfile"]
        subprocess.run(create, env=os.environ | env, check=True, capture_output=True)
        yield f"http://{host}"


@pytest.fixture(scope="module")
def llama_cpp(tmp_path_factory):
    path, converter = program("llama-server"), program("convert_hf_to_gguf.py")
    pytest.importorskip("gguf", reason="llama.cpp's converter needs the gguf package.")
    folder, port = tmp_path_factory.mktemp("llama"), free_port()
    source = in_few_tiles(folder, 512)
    for name, flags in (("model", []), ("mmproj", ["--mmproj"])):
        convert = [sys.executable, converter, source, "--outtype", "q8_0", "--outfile", folder / f"{name}.gguf", *flags]
        subprocess.run(convert, check=True, capture_output=True)
    [projector] = folder.glob("*mmproj*.gguf")
    command = [path, "-m", folder / "model.gguf", "--mmproj", projector, "-c", 2048, "-np", 1, "--offline"]
    with serving([*command, "--host", "127.0.0.1", "--port", port], url := f"http://127.0.0.1:{port}", folder):
        yield url


@contextlib.contextmanager
def in_front_of(url, folder, **flags):
    with InProcess(folder / "data", make_backend, backend=url, **flags) as server:
        yield server


def fits_a_schema(server):
    options = {"response_format": Animal, "max_tokens": 100}
    return server.client.chat.completions.parse(model="any", messages=[asking("A dog, as JSON.")], **options)


def test_ollama_answers_and_is_never_left_to_cut_a_prompt(ollama, tmp_path):
    flags = ["--backend", ollama, "--max-new-tokens", 10]
    assert "Paris" in run_json("ask", "What is the capital of France?", *flags, here=True)["text"]
    assert "1,024" in refused("ask", LONG[:6000], *flags, here=True)
    assert "1024" in refused("ask", LONG, *flags, here=True)
    with in_front_of(ollama, tmp_path) as server:
        assert server.client.models.list().data[0].max_model_len == 1024
        earlier = [asking(LONG[:2500]), {"role": "assistant", "content": "Yes."}] * 2
        assert "earlier messages were dropped" in str(server.chat(*earlier, asking("And?")).notes)
        assert fits_a_schema(server).choices[0].message.parsed
        assert "without the tools" in str(server.chat(asking("Hi"), tools=[NOTE]).notes)
        [(name, arguments)] = calls_of(streamed(server, asking("Adopt a dog."), **NAMED).choices[0])
        assert name == "adopt" and Animal(**arguments)


def test_a_scan_on_ollamas_text_model_ends_with_the_cause(ollama, tmp_path):
    clip = clips.clip(tmp_path / "a.mp4", 2)
    assert "reads text only" in refused("scan", clip, "--backend", ollama, "--data-dir", tmp_path, here=True)


def test_llama_cpp_calls_the_named_tool_and_keeps_its_odds(llama_cpp, tmp_path):
    with in_front_of(llama_cpp, tmp_path) as server:
        assert server.client.models.list().data[0].max_model_len == 2048
        [(name, arguments)] = calls_of(streamed(server, asking("Adopt a dog."), **NAMED).choices[0])
        assert name == "adopt" and Animal(**arguments) and fits_a_schema(server).choices[0].message.parsed
        with contextlib.suppress(openai.BadRequestError):
            server.chat(asking("Hi"), tools=[NOTE], logprobs=True)
        assert server.chat(asking("Hi"), logprobs=True, top_logprobs=2).choices[0].logprobs.content[0].top_logprobs


def test_llama_cpp_sees_a_picture_and_scans(llama_cpp, tmp_path):
    flags = ["--backend", llama_cpp, "--max-new-tokens", 8, "--max-pixels", 512 * 512, "--data-dir", tmp_path]
    reply = run_json("ask", "What animal is this?", "--attach", media.get_image("cheetah1.jpg"), *flags, here=True)
    assert "cheetah" in reply["text"].lower()
    scan = run_json("scan", clips.clip(tmp_path / "a.mp4", 2), "--max-frames", 1, *flags, here=True)
    assert scan["windows"][0]["text"]


def test_vllm_serves_for_us(tmp_path, monkeypatch):
    if not (environment := os.environ.get("TEST_VLLM")):
        pytest.skip("TEST_VLLM names no environment. scripts/build_vllm_cpu.sh makes one.")
    monkeypatch.setenv("VLLM_TARGET_DEVICE", "cpu")
    flags = {
        "model": str(in_few_tiles(tmp_path, 1024)),
        "gpus": "cpu",
        "vllm": environment,
        "graphs": "off",
        "context": 2048,
        "wait": False,
    }
    with in_front_of("vllm", tmp_path, **flags, max_pixels=512 * 512) as server:
        until(lambda: server.health()["state"] in ("ready", "failed"), 900)
        assert server.health()["state"] == "ready", server.health()
        assert "cheetah" in server.text(asking("What animal is this?", part(media.get_image("cheetah1.jpg")))).lower()
        assert fits_a_schema(server).choices[0].message.parsed
        [(name, arguments)] = calls_of(streamed(server, asking("Adopt a dog."), **NAMED).choices[0])
        assert name == "adopt" and Animal(**arguments)
        video = part(clips.clip(tmp_path / "a.mp4", 2), "video") | {"max_frames": 2}
        assert len(server.chat(asking("What happens?", video)).media[0]["timestamps"]) == 2
