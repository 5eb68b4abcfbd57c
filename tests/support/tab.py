"""What the page's script asks of a server, without a browser."""

import contextlib
import json
import re
import threading

import httpx

from models.media.source import DecodedFrames
from models.results import Reply
from tests.support.program import until
from tests.support.scripted import Scripted

SEEN = "A <b>van</b> passes <img src=x onerror=alert(1)>"


class Tab(contextlib.ExitStack):
    def __init__(self, server, browser="a", conversation="", language="en"):
        super().__init__()
        self.conversation = conversation
        headers = {"cookie": f"shardchat_browser={browser * 32}", "accept-language": language}
        self.http = self.enter_context(
            httpx.Client(base_url=server.url, headers=headers, trust_env=False, verify=False, timeout=60)
        )

    def post(self, route, **fields):
        return self.http.post(f"/page/{route}", json={"conversation": self.conversation, **fields})

    def act(self, kind, **fields):
        response = self.post("act", kind=kind, **fields)
        assert response.status_code == 200, response.text
        self.conversation = response.json().get("conversation", self.conversation)
        return response.json()

    def refused(self, kind, **fields):
        response = self.post("act", kind=kind, **fields)
        assert response.status_code in (400, 403), response.text
        return response.json()["problem"]

    def look(self):
        return self.post("look").json()

    def exported(self):
        return json.loads(self.act("export", target="json")["text"])["messages"]

    def ask(self, text, **fields):
        """The answer, as it is exported."""
        self.act("send", text=text, **fields)
        until(lambda: "writing" not in self.look())
        return self.exported()[-1]

    def upload(self, path, **chosen):
        """The file as the message box holds it."""
        [kept] = self.http.post("/gradio_api/upload", files={"files": (path.name, path.read_bytes())}).json()
        return {"path": kept, "name": path.name, **chosen}

    def file(self, name, **headers):
        return self.http.get(f"/files/{self.conversation}/{name}", headers=headers)


def picked(*paths):
    return [{"url": path.as_uri(), "name": path.name} for path in paths]


class Watcher:
    """Has the scripted backend describe a scan's windows, but only so many as a test has allowed."""

    def __init__(self, monkeypatch):
        self.allowed, self.answered = threading.Semaphore(0), []
        usual = Scripted._answer

        def answer(backend, request, sink, cancelled):
            if not request.attachments or not isinstance(request.attachments[0], DecodedFrames):
                return usual(backend, request, sink, cancelled)
            while not cancelled.is_set():
                if self.allowed.acquire(timeout=0.02):
                    self.answered.append(request)
                    return Reply(text=SEEN, completion_tokens=1)
            return Reply(finish_reason="cancelled")

        monkeypatch.setattr(Scripted, "_answer", answer)

    def allow(self, count=1000):
        self.allowed.release(count)


def state(tab):
    return re.findall(r'data-state="(\w+)"', "".join(tab.look()["entries"]))[-1]


def found(tab, scan, **had):
    return tab.post("scan", scan=scan, **had).json()
