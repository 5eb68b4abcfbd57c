"""The OpenAI-compatible API, through the official client."""

import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

from models.protocol.requests import ChatRequest
from models.results import Shown
from tests.support import stock
from tests.support.harness import user
from tests.support.program import asking, part, until
from webapp.http import bodies


@pytest.fixture
def server(serve):
    return serve(max_upload="2MiB", max_attachments=3)


def test_a_video_and_a_picture_get_stocks_answer_and_a_follow_up_reuses_them(served, files):
    question = asking("What is this?", part(files["clip"], "video"), part(files["photo"]))
    first = served.chat(question)
    shown = [Shown(**one) for one in first.media]
    length, ids = stock.answer(served.folder, [user(files["clip"], files["photo"], "What is this?")], shown, 8)
    assert first.choices[0].message.content == stock.text(served.folder, ids)
    assert (first.usage.prompt_tokens, first.usage.total_tokens, first.choices[0].finish_reason) == (
        length,
        length + 8,
        "length",
    )
    second = served.chat(question, first.choices[0].message.to_dict(), asking("Why?"))
    assert second.usage.prompt_tokens_details.cached_tokens >= length


def test_a_stream_carries_the_same_text_and_the_usage(served):
    chunks = list(served.chat(asking("Hello"), max_tokens=20, stream=True, stream_options={"include_usage": True}))
    assert "".join(c.choices[0].delta.content or "" for c in chunks[:-1]) == served.text(asking("Hello"), max_tokens=20)
    assert (chunks[0].choices[0].delta.role, chunks[-2].choices[0].finish_reason) == ("assistant", "length")
    assert (chunks[-1].choices, chunks[-1].usage.completion_tokens) == ([], 20)


def test_stop_seed_and_both_token_limits(served):
    whole = served.text(asking("Hello"), max_tokens=30)
    stopped = served.chat(asking("Hello"), max_tokens=30, stop=whole[9:13]).choices[0]
    assert (stopped.message.content, stopped.finish_reason) == (whole[: whole.index(whole[9:13])], "stop")
    one, again, other = (served.text(asking("Hello"), temperature=1.5, seed=seed, max_tokens=20) for seed in (1, 1, 2))
    assert one == again != other
    assert served.chat(asking("Hello"), max_tokens=None, max_completion_tokens=3).usage.completion_tokens == 3


def test_a_system_prompt_is_added_only_when_given(served):
    plain, led = served.chat(asking("Hi")), served.chat({"role": "developer", "content": "Be brief."}, asking("Hi"))
    assert plain.usage.prompt_tokens < 16 < led.usage.prompt_tokens


def test_models(served):
    assert [model.id for model in served.client.models.list()] == [str(served.folder)]


@pytest.mark.parametrize("stream", [False, True])
def test_an_over_long_prompt_gets_a_400_with_its_length_and_the_limit(served, stream):
    with pytest.raises(openai.BadRequestError, match=r"50\d\d tokens long.* 4096") as caught:
        served.chat(asking("7" * 5000), stream=stream)
    assert caught.value.code == "context_length_exceeded"


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"n": 17}, "for n"),
        ({"temperature": 9}, "temperature"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
    ],
)
def test_errors_have_openais_shape(served, options, said):
    with pytest.raises(openai.BadRequestError, match=said) as caught:
        served.chat(asking("Hi"), **options)
    assert caught.value.type == "invalid_request_error"


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b'{"messages": []}', b'{"messages": [{"role": "tool"}]}', b"\xff"])
def test_a_malformed_request_is_a_400(served, body):
    response = served.http.post("/v1/chat/completions", content=body)
    assert response.status_code == 400 and response.json()["error"]["message"]


def test_no_request_can_name_a_file_or_a_url(server, script, files):
    for url in (str(files["photo"]), files["photo"].as_uri(), f"{server.url}/health"):
        with pytest.raises(openai.BadRequestError, match="base64 data: URL"):
            server.chat(asking("?", {"type": "image_url", "image_url": {"url": url}}))
        assert server.http.get(f"/gradio_api/file={url}").status_code == 403
    for path in (str(files["photo"]), files["photo"].as_uri()):  # a URL is tried in test_endpoints.py
        event = {"data": [{"files": [{"path": path, "meta": {"_type": "gradio.FileData"}}]}], "fn_index": 0}
        assert server.http.post("/gradio_api/queue/join", json=event).status_code == 403
    assert server.http.get(f"/gradio_api/proxy={server.url}/health").status_code == 404
    assert script.requests == []


def test_bad_and_oversized_files_are_refused_and_leave_nothing_behind(server, files, tmp_path):
    (tmp_path / "junk").write_bytes(b"junk" * 100)
    (tmp_path / "large").write_bytes(bytes(3 << 20))
    with pytest.raises(openai.BadRequestError, match="'attachment 2' cannot be used"):
        server.chat(asking("?", part(files["photo"]), part(tmp_path / "junk")))
    with pytest.raises(openai.BadRequestError, match="--max-attachments"):
        server.chat(asking("?", *[part(files["photo"])] * 4))
    with pytest.raises(openai.APIStatusError, match=r"413.*2\.0 MiB"):
        server.chat(asking("?", part(tmp_path / "large")))
    assert server.http.post("/gradio_api/upload", files={"files": bytes(4 << 20)}).status_code == 413
    until(lambda: not any(path.is_file() for path in (server.data / "uploads").rglob("*")))
    assert server.text(asking("Still there?"))


@pytest.mark.parametrize("item", ['{"role":"user","content":"a"}', "{}", "[]", "0"])
def test_a_flood_of_values_is_refused_without_being_parsed(served, item):
    body = f'{{"messages":[{",".join([item] * 400_000)}]}}'
    for route in ("/v1/chat/completions", "/page/act", "/gradio_api/queue/join"):
        response = served.http.post(route, content=body)
        assert response.status_code in (400, 413) and re.search("JSON values|larger than 8", response.text)


def test_json_inside_a_prompt_is_no_flood():
    text = json.dumps([{"a\\": "\\"}] * 60_000)
    bodies.check_values(body := json.dumps({"messages": [asking(text)]}).encode())
    assert ChatRequest.model_validate_json(body).messages[0].content[0].text == text


def test_a_data_folder_that_cannot_be_written_is_named_and_then_recovers(server, files):
    shutil.rmtree(uploads := server.data / "uploads")
    uploads.touch()  # which stops root too, unlike a change of permissions
    with pytest.raises(openai.InternalServerError, match=r"503.*cannot use its data folder"):
        server.chat(asking("?", part(files["photo"])))
    upload = server.http.post("/gradio_api/upload", files={"files": ("a.png", b"a")})
    assert upload.status_code == 503 and upload.text.startswith("The server cannot use its data folder")
    assert str(server.data) not in upload.text
    assert server.text(asking("Text needs no folder."))
    uploads.unlink()
    assert server.text(asking("?", part(files["photo"]))) == "You said: ? (attachment 1)"


def test_running_out_of_file_descriptors_is_named_and_then_recovers(served, files):
    process, question = (
        psutil.Process(served.process.pid),
        {"messages": [asking("?", part(files["photo"]))], "max_tokens": 1},
    )
    limit = process.rlimit(psutil.RLIMIT_NOFILE)
    assert served.http.post("/v1/chat/completions", json=question).status_code == 200  # its connection stays open
    process.rlimit(psutil.RLIMIT_NOFILE, (3, limit[1]))
    try:
        response = served.http.post("/v1/chat/completions", json=question)
    finally:
        process.rlimit(psutil.RLIMIT_NOFILE, limit)
    assert response.status_code == 503 and "ulimit -n" in response.text
    assert served.http.post("/v1/chat/completions", json=question).status_code == 200


@pytest.mark.parametrize("stream", [False, True])
def test_a_dropped_connection_frees_the_cards(served, stream, files):
    cancelled = served.metric("shardchat_requests_total", outcome="cancelled")
    if stream:
        with served.chat(asking("Hello"), max_tokens=4000, stream=True) as chunks:
            next(chunks)
    else:
        with pytest.raises(openai.APITimeoutError):
            served.chat(asking("?", part(files["long"], "video")), max_tokens=500, timeout=0.3)
    until(lambda: served.health()["requests"] == 0)
    assert served.metric("shardchat_requests_total", outcome="cancelled") == cancelled + 1


def test_the_queue_is_bounded(served):
    def ask(number):
        try:
            return served.chat(asking(f"{number} " + "7" * 2100), max_tokens=4).choices[0].finish_reason
        except openai.RateLimitError as error:
            return error.code

    with ThreadPoolExecutor(8) as pool:
        outcomes = list(pool.map(ask, range(8)))
    assert "busy" in outcomes and len(outcomes) - outcomes.count("busy") >= 3


def test_metrics_and_the_log_count_requests_without_their_content(served):
    before = served.metric("shardchat_tokens_total", kind="completion")
    served.chat(asking("swordfish"), max_tokens=5)
    assert served.metric("shardchat_tokens_total", kind="completion") == before + 5
    assert served.metric("shardchat_gpu_memory_bytes", gpu="6") > 0
    assert "completion_tokens=5" in served.log.splitlines()[-1] and "swordfish" not in served.log
