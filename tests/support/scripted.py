"""A backend that needs no model, and the page and the API on top of it, all in the test's own process."""

import contextlib
import socket
import threading
from dataclasses import dataclass, field

import pytest

from models.backends.base import Backend
from models.backends.estimate import EstimatedFormat
from models.conversation import Delta, Progress, Request
from models.errors import UserError
from models.hardware import gpus
from models.hardware.cards import Usage, imagined
from models.media.fit.fitter import fit, open_files
from models.media.fit.words import Words
from models.planning import make_plan
from models.results import Reply
from models.serving.manager import Manager
from models.settings import Serving, Settings
from tests.support.harness import user
from tests.support.program import Client
from webapp import server
from webapp.page import saved_settings
from webapp.state import AppState

CARDS = imagined("3x24GiB")
MODEL = "Qwen/Qwen2-VL-2B-Instruct"
CONTEXT = 4096


def cards_of(settings):
    return [CARDS[gpu] for gpu in gpus.select(settings.gpus)] or [gpus.host_card()]


def open_gate():
    (gate := threading.Event()).set()
    return gate


@dataclass
class Script:
    """Called with settings, it makes a backend, as the manager asks of it.

    An answer repeats its question, names the files of the conversation, and has a "!" for each time that it was
    asked before. The question's first word changes that:
    "slowly" goes on until it is cancelled or `finish` is set, "silently" does the same with no text,
    "queue" waits in the queue until then, "fail" raises the rest as an error, and "doubt" does so once `finish` is set.
    With thinking on it reasons first. A limit of one token ends it there, and "ponder" waits there for `finish`.
    """

    backends: list = field(default_factory=list)
    requests: list = field(default_factory=list)
    with_words: list = field(default_factory=list)  # the requests once their videos' words have been added
    prefetches: list = field(default_factory=list)
    may_prefetch: threading.Event = field(default_factory=open_gate)  # promoting a prefetch opens it
    forgotten: set = field(default_factory=set)
    unloadable: dict = field(default_factory=dict)  # what the loading of a model raises
    may_load: threading.Event = field(default_factory=open_gate)
    finish: threading.Event = field(default_factory=threading.Event)
    planned: bool = False  # whether a backend has a plan, which takes a moment to make

    def __call__(self, settings, loader):
        self.backends.append(Scripted(settings, self, loader))
        return self.backends[-1]


class Scripted(Backend):
    def __init__(self, settings, script, loader):
        super().__init__(settings)
        self.script, self.loader, self.closed = script, loader, False

    def start(self, report):
        report(Progress("load", 1, 2))
        while not self.script.may_load.wait(0.01) and not self.closed:
            pass
        if error := self.script.unloadable.get(self.model):
            raise error
        self.model = self.model or MODEL
        if self.script.planned:
            cards = cards_of(self.settings)
            self.plan = make_plan(self.settings.replace(model=self.model), cards)[1]
            self.notes, self.usage = self.plan.notes, [Usage(card, 1 << 30) for card in cards]
        report(Progress("load", 2, 2))

    def submit(self, request, sink):
        (self.script.prefetches if request.is_prefetch else self.script.requests).append(request)
        cancelled = threading.Event()

        def answer():
            try:
                sink(self._answer(request, sink, cancelled))
            except UserError as error:
                sink(error)

        threading.Thread(target=answer, daemon=True).start()
        return cancelled.set

    def _answer(self, request, sink, cancelled):
        model, words = EstimatedFormat(CONTEXT), Words()
        words.choose(request, model, self.safe_context)
        with_words = words.added_to(request)
        self.script.with_words.append(with_words)
        said = with_words.messages[-1].text
        prompt = fit(
            model, open_files(model, with_words, self.loader, threading.Event()), request.generation, model.room
        )
        if request.is_prefetch:
            sink(Progress("encode", 1, 4))
            while not self.script.may_prefetch.wait(0.01):
                if cancelled.is_set():
                    return Reply(finish_reason="cancelled")
            return Reply(prompt_tokens=100)
        manner, _, rest = said.partition(" ")
        if manner in ("queue", "doubt"):
            sink(Progress("queue", 1))
            self.script.finish.wait(60)
            if cancelled.is_set():
                return Reply(finish_reason="cancelled")
        if manner in ("fail", "doubt"):
            raise UserError(rest)
        sink(Progress("prompt"))
        reply = Reply(prompt_tokens=len(request.messages), notes=prompt.notes, media=prompt.shown)
        words.account_for(reply)

        def write(text):
            reply.text, reply.completion_tokens = reply.text + text, reply.completion_tokens + 1
            sink(Delta(text))

        if request.generation.thinking == "on":
            for text in ("They said: ", said):
                reply.reasoning += text
                sink(Delta(text, is_reasoning=True))
            if request.generation.max_new_tokens == 1:
                return reply.model_copy(update={"finish_reason": "length"})
            while manner == "ponder" and not self.script.finish.is_set():
                if cancelled.wait(0.02):
                    return reply.model_copy(update={"finish_reason": "cancelled"})
        if manner != "silently":
            write(f"You said: {said}" + "!" * (self.script.requests.count(request) - 1))
            for file in request.attachments:
                write(f" ({file.name})")
        while manner in ("slowly", "silently") and not self.script.finish.is_set():
            if self.failure or self.closed:
                raise UserError(self.failure or "The model was unloaded.", "unavailable")
            if cancelled.wait(0.02):
                reply.finish_reason = "cancelled"
                break
            if manner == "slowly":
                write(" and on")
        return reply

    def promote(self, draft):
        self.script.may_prefetch.set()

    def forget(self, scopes):
        self.script.forgotten |= scopes

    def close(self):
        self.closed = True


class InProcess(Client, contextlib.ExitStack):
    def __init__(self, data, make_backend, port=0, wait=True, **flags):
        super().__init__()
        serving = {name: flags.pop(name) for name in Serving.model_fields if name in flags}
        settings, self.data = Settings.parse(flags), data
        listener = self.enter_context(socket.create_server(("127.0.0.1", port)))
        self.state = AppState(settings, Serving.parse({"data_dir": data, **serving}), make_backend)
        self.callback(self.state.close)
        self.state.models.offer(saved_settings.extra_models(self.state))
        self.state.manager.apply(saved_settings.at_start(self.state, settings, flags))
        self.enter_context(server.running(self.state, listener))
        self.connect(f"http://127.0.0.1:{listener.getsockname()[1]}")
        if wait:
            self.wait_for("ready")


@pytest.fixture
def start_manager(script):
    with contextlib.ExitStack() as managers:

        def start(backend=script, wait=True, **flags):
            settings = Settings(**{"model": "first", **flags})
            manager = managers.enter_context(contextlib.closing(Manager(settings, backend)))
            loading = manager.apply(settings)
            if wait:
                loading.result(60)
            return manager

        yield start


def asked(manager, *parts):
    return manager.submit(Request((user(*parts),)))


def reply_of(answer):
    return list(answer)[-1]
