"""`watch`: follow live cameras until it is stopped."""

import argparse
import contextlib
import json

from cli import flags
from cli.terminal import err, print_notes, stop_on_sigterm
from models.errors import printable
from models.serving.manager import Manager
from models.settings import Settings
from models.tasks.watch.options import Event, WatchOptions
from models.tasks.watch.watcher import Watch


def run(arguments: argparse.Namespace, settings: Settings) -> int:
    arguments.watch = arguments.sources or arguments.watch
    options = flags.own(arguments, WatchOptions)
    stop_on_sigterm(KeyboardInterrupt)
    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as stack:
        manager = stack.enter_context(contextlib.closing(Manager(settings, cache=flags.cache(arguments))))
        watch = Watch(manager, options, settings.generation, lambda note: print_notes([note], arguments.verbose))
        stack.callback(watch.close)
        manager.apply(settings)
        with err.status("Connecting, and loading the model"):
            watch.start()
        print_notes(manager.notes, arguments.verbose)
        for feed in watch.feeds:
            err.print(printable(f"Watching {feed.source.name}. Its footage is in {feed.folder}"))
        for event in watch.events():
            print(json.dumps(event.to_json()) if arguments.json else printable(_line(event)), flush=True)
    return 0


def _line(event: Event) -> str:
    what = f"{event.find} ({event.score:.2f})" if event.find else event.event
    return "  ".join(filter(None, [event.clock.replace("T", " "), event.camera, what, event.text, event.clip]))
