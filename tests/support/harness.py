"""The engine in the test's own process, where one start of Python can serve many sets of simulated cards."""

import contextlib
import itertools
import queue
import threading
from pathlib import Path

from models.conversation import Attachment, Message, Request
from models.engine.startup import start_engine
from models.errors import UserError
from models.hardware.survey import open_cards
from models.media.fit import budget
from models.media.loader import MediaLoader
from models.media.source import View
from models.results import Reply
from models.settings import Generation, Settings
from tests.support.program import until

LOADER = MediaLoader(Settings())
MAX_BATCH = 2  # unless a test needs more: each batch size takes time to capture


def user(*parts):
    return Message("user", tuple(p if isinstance(p, str | Attachment) else Attachment(p, p.name) for p in parts))


def said(reply):
    return Message("assistant", (reply.text,))


class Running:
    def __init__(self, folder, **options):
        if (language := Path(folder, "language")).exists():
            options.setdefault("language_model", str(language))
        settings = Settings(
            **{"model": str(folder), "dtype": "float32", "reserve": 0, "max_batch": MAX_BATCH, "draft": "off"} | options
        )
        cards = open_cards([] if settings.gpus == "cpu" else None)
        self.events, self.sequences, self.numbers, self.log = {}, {}, itertools.count(), []
        self.engine = start_engine(settings, cards, LOADER, self._emit, lambda progress: None)
        self.runner, self.plan = self.engine.runner, self.engine.plan
        self.thread = threading.Thread(target=self._run, daemon=True)
        self.thread.start()

    def _emit(self, number, event):
        self.log.append((number, event))
        self.events[number].put(event)

    def _run(self):
        try:
            self.engine.run()
        except Exception as error:
            for events in self.events.values():
                events.put(error)

    def submit(self, *messages, tokens=12, stop=(), request=None, **generation):
        number = next(self.numbers)
        self.events[number] = queue.SimpleQueue()
        self.sequences[number] = self.engine.submit(
            number, Request(messages, Generation(max_new_tokens=tokens, **generation), stop, **request or {})
        )
        return number

    def result(self, number):
        """The Reply, with the answer's token ids added as `ids`."""
        while not isinstance(event := self.events[number].get(timeout=120), Reply | Exception):
            pass
        if isinstance(event, Exception):
            raise event
        vars(event)["ids"] = self.sequences[number].output_ids
        return event

    def ask_together(self, *questions, **options):
        """Their replies. The engine is held until it has them all, so that they are batched whatever the timing."""
        with self.held(len(questions)):
            numbers = [self.submit(question, **options) for question in questions]
        return [self.result(number) for number in numbers]

    @contextlib.contextmanager
    def held(self, requests):
        entered, released = threading.Event(), threading.Event()
        self.engine.inbox.put(lambda: entered.set() or released.wait(60))
        entered.wait(60)
        yield
        until(lambda: self.engine.inbox.qsize() >= requests)
        released.set()

    def ask(self, *messages, **options):
        return self.result(self.submit(*messages, **options))

    def refusal(self, *messages, **options):
        try:
            self.ask(*messages, **options)
        except UserError as error:
            return str(error)
        raise AssertionError("it was answered")

    def close(self):
        self.engine.close()
        self.thread.join(30)


def running(folder, **options):
    return contextlib.closing(Running(folder, **options))


NEVER = threading.Event()


def look(path, count=5, loader=LOADER):
    media = loader.open(0, Attachment(path, path.name), NEVER)
    frames = budget.spread(media, min(count, len(media.source.times))) if media.source.kind == "video" else ()
    view = View(media, media.source.kind, media.source.width, media.source.height, 0, frames)
    return view, list(loader.frames(view, NEVER))
