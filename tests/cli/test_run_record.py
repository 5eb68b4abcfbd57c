import datetime
import io
import json
import shlex
import sys

import pytest

import shardchat
from models import __version__
from tests.support import program
from tests.support.program import asking
from tests.support.scripted import MODEL
from tests.support.stand_in import StandIn
from webapp.page import details
from webapp.page.html import templates_in


def ask(server, *arguments):
    return program.run_json("ask", *arguments, "--backend", server.url, "--backend-key", "secret", here=True)


def test_the_seed_that_was_used_is_recorded():
    with StandIn() as server:
        made = ask(server, "Hi", "--temperature", 0.7, "--top-k", 5, "--system", "Be brief.")["run"]
        assert server.streams[-1]["seed"] == made["seed"]
        assert datetime.datetime.fromisoformat(made.pop("time")).tzinfo
        assert made == {
            "model": "only",
            "revision": None,
            "dtype": None,
            "quantize": None,
            "context": 8192,
            "system": "Be brief.",
            "temperature": 0.7,
            "top_p": 1,
            "top_k": 5,
            "max_new_tokens": 1024,
            "seed": made["seed"],
            "version": __version__,
        }
        ask(server, "Hi", *shlex.split(details.run_as_flags(made)))
        assert server.streams[-1] == server.streams[-2]


def test_a_dash_reads_the_question_from_standard_input(monkeypatch):
    with StandIn() as server:
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("\ufeff这是\r\n什么？\r\n".encode())))
        ask(server, "-")
        assert server.streams[-1]["messages"][-1]["content"] == "这是\n什么？"
        for data, cause in (("What?".encode("utf-16"), "UTF-8"), (b"\n", "empty")):
            monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
            assert cause in program.refused("ask", "-", "--backend", server.url, here=True)


def test_the_api_and_a_peer_give_the_servers_own_record(serve):
    server = serve(system="<b>Be brief.</b>")
    made = server.chat(asking("Hi")).model_extra["run"]
    with shardchat.connect(server.url) as model:
        assert model.ask("Hi").run.system == made["system"] == "<b>Be brief.</b>"
    assert made["model"] == MODEL and "<b>" not in templates_in("en", "")["common"].footer([], made)


@pytest.mark.slow
def test_giving_the_values_back_gives_the_same_answer(checkpoint):
    first = program.run_json("ask", "Hi", "--model", checkpoint("qwen2"), "--temperature", 2, "--max-new-tokens", 16)
    again = program.run_json("ask", "Hi", *shlex.split(details.run_as_flags(first["run"])))
    assert again["text"] == first["text"] and first["run"]["dtype"] and first["run"]["context"]
    assert json.dumps(again["run"] | {"time": ""}) == json.dumps(first["run"] | {"time": ""})
