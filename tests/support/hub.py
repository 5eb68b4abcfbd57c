"""A model hub on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import huggingface_hub as hub
import pytest


class Hub(BaseHTTPRequestHandler):
    """Serves the folders in `server.revisions`, each as a commit of any repository."""

    def do_GET(self):
        words = urlsplit(self.path).path.strip("/").split("/")
        if len(words) < 4:  # the hub's client also fetches things that belong to no repository
            return self.reply(404, b"", {})
        is_listing, (revision, *name) = words[0] == "api", words[5:] if words[0] == "api" else words[3:]
        commits = {commit_of(folder): folder for folder in self.server.published}
        if not (folder := (commits | self.server.revisions).get(revision)):
            return self.reply(404, b"", {"X-Error-Code": "RevisionNotFound"})
        headers = {"X-Repo-Commit": commit_of(folder)}
        if is_listing:
            rows = [{"type": "file", "path": p.name, "size": p.stat().st_size, "oid": "0"} for p in folder.iterdir()]
            return self.reply(200, json.dumps(rows).encode(), headers)
        if not (path := folder.joinpath(*name)).exists():
            return self.reply(404, b"", headers | {"X-Error-Code": "EntryNotFound"})
        return self.reply(200, path.read_bytes(), headers | {"ETag": hashlib.sha1(path.read_bytes()).hexdigest()})

    do_HEAD = do_GET

    def reply(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    def log_message(self, *_):
        pass


def commit_of(folder):
    return hashlib.sha1(bytes(folder)).hexdigest()


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """`publish(main=folder)` moves a branch of a hub on loopback. The cache starts empty."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.revisions, server.published, url = {}, [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setattr(hub.constants, "ENDPOINT", url)
        monkeypatch.setattr(hub.hf_api.api, "endpoint", url)
        monkeypatch.setattr(
            hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        yield lambda **branches: (server.revisions.update(branches), server.published.extend(branches.values()))
        server.shutdown()
