"""`serve`: the page and the API. They are up while the model loads."""

import argparse
import contextlib
import logging
import socket
import time

from cli import flags
from cli.terminal import err, follow_loading, print_notes, stop_on_sigterm
from models.checkpoints import disk
from models.checkpoints.hub import NotFetchedError
from models.errors import CardMaskError, UserError, gist
from models.settings import Serving, Settings
from models.tasks.watch.options import WatchOptions
from webapp import server
from webapp.auth.access import is_loopback
from webapp.http import logs
from webapp.page import gradio_internals, saved_settings
from webapp.state import AppState

log = logging.getLogger("shardchat")


def run(arguments: argparse.Namespace, settings: Settings) -> int:
    serving = Serving.parse(flags.given(arguments, Serving))
    logs.configure(serving.log_level)
    stop_on_sigterm(server.Terminated)
    with _listen(serving) as listener, contextlib.closing(AppState(settings, serving)) as state:
        wanted = saved_settings.at_start(state, settings, flags.given(arguments, Settings))
        state.models.offer(saved_settings.extra_models(state))
        loading = state.manager.apply(wanted)
        if arguments.watch:
            state.begin_watching(flags.own(arguments, WatchOptions))
        with contextlib.suppress(KeyboardInterrupt), server.running(state, listener) as thread:
            _announce(serving, listener.getsockname()[1], state.access.is_closed)
            try:
                follow_loading(state.manager, loading)
            except UserError as error:
                if wanted.is_remote and error.code == "unavailable" and state.saved.history.with_running_scans():
                    err.print(f"No model answers yet, and a scan is waiting for one: {error}")
                else:
                    _recover(state, error, wanted, settings)
            if backend := state.manager.backend:
                print_notes(backend.notes, serving.verbose)
                log.info("%s is ready", backend.model)
            while thread.is_alive():  # a `join` that a signal interrupts would mark the thread as ended
                time.sleep(0.5)
    return 0


def _recover(state: AppState, error: UserError, wanted: Settings, settings: Settings) -> None:
    """A mistake in the flags ends the program. Without one, the page stays up, where another model can be chosen."""
    first = error
    for other in saved_settings.fallbacks(wanted, settings):
        try:
            follow_loading(state.manager, state.manager.apply(other))
        except UserError as later:
            error = later
        else:
            return saved_settings.note(state, saved_settings.passed_over(wanted, other, first))
    if error is not first:
        saved_settings.note(state, saved_settings.passed_over(wanted, state.manager.settings, first))
    lacks_default = settings.model is None and isinstance(error, NotFetchedError)
    if lacks_default and (at_hand := disk.models(settings.model_dir)):
        saved_settings.note(state, saved_settings.offer(at_hand))
    elif not settings.without("model_dir").loads_like(Settings()) or isinstance(error, CardMaskError):
        raise error
    return err.print(f"No model is loaded: {error}")


def _listen(serving: Serving) -> socket.socket:
    try:
        return socket.create_server(
            (serving.host, serving.port), family=socket.AF_INET6 if ":" in serving.host else socket.AF_INET
        )
    except OSError as error:
        raise UserError(
            f"Cannot listen on {serving.host}:{serving.port} ({gist(error)}). Choose another --port or --host."
        ) from None


def _announce(serving: Serving, port: int, is_closed: bool) -> None:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(serving.host, serving.host)
    print(f"ShardChat is at http://{f'[{host}]' if ':' in host else host}:{port}", flush=True)
    if (serving.share or not is_loopback(serving.host)) and not is_closed:
        err.print(
            "Warning: anyone who can reach this server can use it. Close it with `users add`, --auth or --api-key."
        )
    if serving.share:
        try:
            print(f"Public link: {gradio_internals.open_public_link(host, port)}", flush=True)
        except Exception as error:  # Gradio, too, carries on without it
            err.print(f"Warning: there is no public link ({gist(error)}). The local address still works.")
