"""Sends a watch's events through Apprise. A target that fails is tried again, and holds up no other."""

import hashlib
import logging
import re
import threading
import time
from collections.abc import Callable

import apprise
from apprise.attachment.memory import AttachMemory

from ...errors import UserError
from ...notes import Note
from .options import Event
from .store import Store

LONGEST_PAUSE, GIVEN_UP_SECONDS = 300, 24 * 3600
TITLES = {"offline": "is offline", "online": "is online", "behind": "was not fully watched"}
logging.getLogger("apprise").disabled = True  # its messages quote the addresses


class Notifier:
    def __init__(self, url: str, number: int, warn: Callable[[Note], None]) -> None:
        """A plain web address is taken for a webhook that gets JSON."""
        self.target = hashlib.sha256(url.encode(errors="replace")).hexdigest()[:16]
        self._name = f"{number} ({url.partition('://')[0][:20]}://)" if "://" in url else str(number)
        self._warn = warn
        self._is_failing = False
        self._apprise = apprise.Apprise()
        if not (self._apprise.add(url) or self._apprise.add(re.sub("^http", "json", url))):
            raise UserError(
                "{@notify} number {name} is no URL that Apprise knows, such as ntfy://topic or json://host/path.",
                name=self._name,
            )

    def send_due(self, stores: list[Store], stopped: threading.Event) -> None:
        for store in stores:
            self._send_due(store, stopped)

    def _send_due(self, store: Store, stopped: threading.Event) -> None:
        due = "SELECT * FROM deliveries JOIN events USING (id) WHERE target = ? AND due <= ? AND NOT is_under_way"
        while not stopped.is_set() and (
            rows := store.run(f"{due} ORDER BY due > 0, id LIMIT 1", self.target, time.time())
        ):
            [row] = rows
            own = (row["id"], self.target)
            store.run("UPDATE deliveries SET is_under_way = 1 WHERE id = ? AND target = ?", *own)
            is_sent = self._send(Event.model_validate_json(row["event"]), row["picture"])
            age = time.time() - row["told_at"]
            if is_sent or age > GIVEN_UP_SECONDS:
                store.run("DELETE FROM deliveries WHERE id = ? AND target = ?", *own)
            else:
                again = time.time() + min(max(1, age / 2), LONGEST_PAUSE)
                store.run("UPDATE deliveries SET is_under_way = 0, due = ? WHERE id = ? AND target = ?", again, *own)
            if not is_sent and not self._is_failing:
                note = Note(
                    "{@notify} number {name} does not take its notifications. They are tried again for a day.",
                    "not_notified",
                    name=self._name,
                )
                self._warn(note)
            self._is_failing = not is_sent
            if not is_sent:
                return

    def _send(self, event: Event, picture: bytes | None) -> bool:
        title = f"{event.camera}: {event.find}" if event.find else f"{event.camera} {TITLES[event.event]}"
        body = f"{event.text}\n{event.camera}, {event.clock.replace('T', ' ')}"
        frame = picture and AttachMemory(picture, name="frame.jpg", mimetype="image/jpeg")
        kind = apprise.NotifyType.WARNING if event.event in ("offline", "behind") else apprise.NotifyType.INFO
        return bool(self._apprise.notify(body, title, kind, apprise.NotifyFormat.TEXT, attach=frame or None))
