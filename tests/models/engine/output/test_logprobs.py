"""Log probabilities: from the cards, through other servers, and out of the API."""

import openai
import pytest
import torch

from models.conversation import Request
from models.engine.output.detokenizer import Detokenizer
from models.engine.output.logprobs import fetch_sampled
from models.engine.output.sampler import SamplingState, sample
from models.engine.output.vocabulary import Vocabulary
from models.results import TokenLogprob
from models.serving.manager import make_backend
from models.settings import Generation
from tests.support import checkpoints, generic_checkpoints, stock
from tests.support.harness import running, user
from tests.support.program import asking
from tests.support.scripted import InProcess
from tests.support.stand_in import StandIn


@pytest.mark.parametrize("engine", ["own", "generic"])
def test_they_are_stocks_whatever_the_temperature_and_penalty(engine, checkpoint, tmp_path):
    folder = checkpoint("qwen2-4") if engine == "own" else generic_checkpoints.BUILDERS["mistral"](tmp_path)
    with running(folder, gpus="cpu", context=256) as model:
        options = {"temperature": 1.7, "repetition_penalty": 1.5, "seed": 1, "tokens": 5}
        reply = model.ask(user("Hello"), request={"logprobs": 3}, **options)
        plain = model.ask(user("Hello"), **options)
        prompt = model.sequences[0].prompt.ids
    assert (plain.ids, plain.logprobs) == (reply.ids, [])
    with torch.no_grad():
        expected = stock.load(folder)[0](torch.tensor([prompt + reply.ids])).logits[0, len(prompt) - 1 : -1]
    for row, token, given in zip(expected.log_softmax(1), reply.ids, reply.logprobs, strict=True):
        assert given.logprob == pytest.approx(float(row[token]), abs=1e-3)
        assert [one.logprob for one in given.top] == pytest.approx(row.topk(3).values.tolist(), abs=1e-3)


def test_only_the_rows_that_ask_get_them_and_the_host_does_not_wait(rig):
    machine = rig("24GiB").attach()
    states = [SamplingState(Generation(), 1.0, 0, set(), logprobs=count) for count in (2, None, 0)]
    logits, waits = torch.eye(3, 50).to(0), machine.host_syncs
    result = fetch_sampled(logits, sample(logits, states), states)
    assert machine.host_syncs == waits
    assert [(one.token, len(one.logprobs)) for one in result()] == [(0, 3), (1, 0), (2, 1)]


def test_the_bytes_of_tokens_join_into_the_text():
    tokenizer, text = checkpoints.tokenizer([]), " The 猫 sleeps\n"
    vocabulary = Vocabulary(tokenizer)
    assert b"".join(vocabulary[token] for token in tokenizer.encode(text)) == text.encode()
    assert vocabulary[len(tokenizer) + 5] == b""


@pytest.mark.parametrize(
    ("written", "reported"), [(" ", " "), ("<", "<"), ("<think>Hm.</think>\n\nThe dog", "The dog"), ("dog END", "dog ")]
)
def test_the_answers_tokens_are_reported_even_if_they_show_nothing(written, reported):
    tokenizer = checkpoints.tokenizer([])
    stream = Detokenizer(tokenizer, ("END",))
    for token in tokenizer.encode(written):
        stream.add_logprobs([TokenLogprob(tokenizer.decode([token]), -1.0)])
        stream.add(token)
    stream.finish()
    assert "".join(one.token for one in stream.logprobs) == reported


def test_the_api_gives_the_same_streamed_and_whole(served):
    options = {"logprobs": True, "top_logprobs": 2}
    choice = served.chat(asking("Hello"), **options).choices[0]
    chunks = [chunk.choices[0] for chunk in served.chat(asking("Hello"), stream=True, **options)]
    whole, streamed = choice.logprobs.content, [one for c in chunks if c.logprobs for one in c.logprobs.content]
    assert len(whole) == 8 and [one.bytes for one in streamed] == [one.bytes for one in whole]
    assert all(len(one.top_logprobs) == 2 and one.top_logprobs[0].token == one.token for one in whole)
    assert served.chat(asking("Hello")).choices[0].logprobs is None


@pytest.mark.parametrize("manner", ["gives", "refuses", "ignores"])
def test_another_servers_are_passed_on_or_missed_by_name(manner, tmp_path):
    with StandIn() as far, InProcess(tmp_path, make_backend, backend=far.url, backend_key="secret") as server:
        far.logprobs, far.deltas = manner, [{"content": " "}, {"content": "Yes"}]
        for _ in range(2):
            *_, reply = server.state.manager.submit(Request((user("Is it?"),), logprobs=2))
        assert reply.text == "Yes" and len(far.streams) == 2 + (manner == "refuses")
        if manner == "gives":
            assert [[other.token for other in one.top] for one in reply.logprobs] == [[" ", "No"], ["Yes", "No"]]
            assert server.chat(asking("Is it?"), logprobs=True).choices[0].logprobs.content[1].bytes == [*b"Yes"]
            return
        assert reply.logprobs == []
        for stream in (False, True):
            with pytest.raises(openai.BadRequestError, match="logprobs"):
                server.chat(asking("Is it?"), logprobs=True, stream=stream)
