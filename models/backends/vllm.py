"""vLLM as a child: started on loopback with a valid layout, watched, and ended with us."""

import contextlib
import functools
import math
import os
import re
import secrets
import shutil
import socket
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import openai

from ..checkpoints.fingerprint import files_fingerprint
from ..conversation import Message, Progress, Request
from ..errors import UserError, printable, say_stopped
from ..hardware import gpus
from ..hardware.cards import Card
from ..media.loader import MediaLoader
from ..media.source import Media
from ..notes import Note, Text
from ..placement.plan import Plan
from ..process import Helper, HelperError
from ..results import Reply
from ..settings import Settings
from ..structured.qwen_tools import with_qwen_tools
from ..thinking import Thinking
from . import dialects
from .base import Sink
from .estimate import EstimatedFormat
from .remote import RemoteBackend
from .server import Server

LOADING_TIMEOUT = 60  # without a line of output, in units of --hang-timeout
ERROR_LINE = re.compile(r"\w*(Error|Exception): .*|error: .*")


def find_program(named: str) -> Path:
    """Our own environment may not be on the PATH."""
    if not (found := shutil.which(named) or shutil.which(named, path=Path(sys.executable).parent)):
        raise UserError(
            "There is no vLLM program at '{named}'.[ Install it in an environment of its own, and name that with "
            "{@vllm}.]",
            named=named,
        )
    return Path(found).absolute()


class VllmBackend(RemoteBackend):
    name = "vLLM"
    poll_seconds = 0.5
    reads_files = True

    def __init__(self, settings: Settings, loader: MediaLoader) -> None:
        super().__init__(settings, loader)
        self._guardian: Helper | None = None
        self._first_error = ""  # that it printed while it started
        self._surveyed: list[Card] = []
        self._printed_at, self._ready = time.monotonic(), False
        self._writes_qwen_tools = False
        self._lock = threading.Lock()

    @property
    def cards(self) -> list[Card]:
        return self._surveyed

    @property
    def fingerprint(self) -> str:
        return self.plan.fingerprint if self.plan else ""

    @property
    def thinking(self) -> Thinking:
        return self.plan.thinking if self.plan else Thinking()

    def start(self, report: Callable[[Progress], None]) -> None:
        from ..placement.vllm import VllmPlan
        from ..planning import make_plan

        program, self._surveyed = find_program(self.settings.vllm_program), gpus.survey(self.settings)
        family, plan = make_plan(self.settings, self._surveyed, to_load=True)
        assert isinstance(plan, VllmPlan)
        if not plan.fits:
            raise UserError(plan.refusal)
        folder = family.checkpoint.fetch(functools.partial(self._report_unless_closed, report))
        local, plan.files = plan, files_fingerprint(family.checkpoint)
        if folder != Path(plan.model):  # given the id, vLLM would ask the hub
            local = replace(plan, model=str(folder), flags=[*plan.flags, "--served-model-name", plan.model])
        offline = {} if plan.own_flags else {"HF_HUB_OFFLINE": "1"}  # the user's flags may name other models
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        key = secrets.token_urlsafe()  # others on this machine can reach loopback too
        path = os.pathsep.join([str(program.parent), os.environ.get("PATH", os.defpath)])
        env = {**offline, **os.environ, **plan.environment, "VLLM_API_KEY": key, "PATH": path}
        self._health = f"http://127.0.0.1:{port}/health"
        self.server = Server(f"http://127.0.0.1:{port}/v1", key, self.settings.hang_timeout, trust_env=False)
        self.server.dialect = dialects.VLLM
        plan.thinking = family.published_thinking
        self._writes_qwen_tools = family.knows_qwen_tools and "tools" not in family.published_template
        with self._lock:
            if self.failure:
                raise UserError(self.failure, "unavailable")
            self._guardian = Helper("models.backends.guardian", {})
        threading.Thread(target=self._run, args=([str(program), *local.arguments(port)], env), daemon=True).start()
        report(Progress("load"))
        self._printed_at, timeout = time.monotonic(), self.settings.hang_timeout * LOADING_TIMEOUT
        while not self.wait_for(self.poll()):
            if time.monotonic() - self._printed_at > timeout:
                raise UserError(
                    "The model did not load: vLLM hung for {seconds:.0f} seconds.", "unavailable", seconds=timeout
                )
            time.sleep(self.poll_seconds)
        self._follow_overrides(plan)
        self.plan, self.notes, self._ready = plan, plan.notes, True
        self.takes_tools = bool(re.search("--tool.call.parser", " ".join(plan.arguments(port))))
        self.server.forces_calls = self.takes_tools
        sees = "everything" if family.sees == "all at once" else family.sees
        self.format = EstimatedFormat(plan.shape.context, sees, family.name, dialects.VLLM)
        self.spawn(self.watch())

    def _report_unless_closed(self, report: Callable[[Progress], None], progress: Progress) -> None:
        if self.failure:
            raise UserError(self.failure, "unavailable")
        report(progress)

    def _follow_overrides(self, plan: Plan) -> None:
        """--vllm-args may have changed the model's name or its context, so the server is asked for both."""
        listed: dict[str, openai.types.Model] = {}
        with contextlib.suppress(openai.OpenAIError):
            listed = self.wait_for(self.server.list_models())
        self.model = plan.model if plan.model in listed else next(iter(listed), plan.model)
        self.server.model, self.server.card = self.model, listed.get(self.model)
        self.server.context = context = getattr(self.server.card, "max_model_len", None) or plan.shape.context
        if context != plan.shape.context:
            plan.notes.append(
                Note(
                    "vLLM runs with a context of {context:,} tokens, in place of the planned {planned:,}.",
                    "context_lowered",
                    context=context,
                    planned=plan.shape.context,
                )
            )
            plan.shape = replace(plan.shape, context=context)

    async def poll(self) -> bool:
        """After its engine has died, vLLM may go on listing its model. Only /health tells."""
        try:
            await self.server.client.get(self._health, cast_to=bytes, options={"timeout": self.settings.hang_timeout})
        except openai.OpenAIError:
            return False
        return True

    def down_for(self, seconds: float) -> None:
        if seconds > self.settings.hang_timeout:
            self._lost(Text("vLLM failed its health check for {seconds:.0f} seconds", seconds=seconds))

    def _run(self, command: list[str], env: dict[str, str]) -> None:
        assert self._guardian
        status = None
        with contextlib.suppress(HelperError):
            status = self._guardian.call("run", command, env, timeout=math.inf, on_report=self._print)
        cause = "" if self._ready else self._first_error
        self._lost(Text("vLLM ended with status {status}{cause}", status=status, cause=cause))

    def _print(self, line: str) -> None:
        """Of several errors the first is kept, since the later ones only say that the engine did not start."""
        self._printed_at = time.monotonic()
        print(printable(line), file=sys.stderr)
        if not self._ready and not self._first_error and (found := ERROR_LINE.search(line)):
            self._first_error = f" ({found[0][:300].rstrip('.')})"

    def _lost(self, how: Text) -> None:
        self.give_up(say_stopped(how) if self._ready else Text("The model did not load: {cause}.", cause=how))

    async def write_messages(
        self, request: Request, opened: list[Message[Media]], reply: Reply, sink: Sink, cancelled: threading.Event
    ) -> list[dict[str, Any]]:
        messages = await super().write_messages(request, opened, reply, sink, cancelled)
        tools = [tool.to_json() for tool in request.tools]
        return with_qwen_tools(messages, tools) if self._writes_qwen_tools else messages

    def extras(self, request: Request, messages: list[dict[str, Any]]) -> dict[str, Any]:
        """Stated, since vLLM would else take Qwen's own `top_k` and `top_p`, with which temperature does nothing."""
        return {"top_p": request.generation.top_p}

    def close(self) -> None:
        with self._lock:
            super().close()
        if self._guardian:
            self._guardian.close(timeout=10)
