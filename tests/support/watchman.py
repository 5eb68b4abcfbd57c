"""An OpenAI-compatible server on loopback that tells what is red in the pictures that it is sent."""

import base64
import io
import json
import math
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
from PIL import Image

from tests.support import program


class Watchman(ThreadingHTTPServer):
    """`odds` holds P(yes) without and with something red, or is None for a server that gives no logprobs.

    It refuses a prompt of more than `context` characters, and fails every request after `budget` answers.
    """

    request_queue_size = 128

    def __init__(self, odds=None, context=100_000, budget=math.inf, port=0):
        super().__init__(("127.0.0.1", port), Handler)
        self.odds, self.context, self.budget, self.lock = odds, context, budget, threading.Lock()
        self.card = {"id": "watchman"}  # as it lists its model
        self.stalls = False  # whether it begins an answer about a picture, and never ends it
        self.judge = None  # if given, it makes P(yes) from the question and the pictures, or gives the answer's text
        self.bodies = []
        self.asked = []  # the text of each request that was answered, with the number of its pictures
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()


def pixels_of(url):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))).astype(int)


def has_red(pixels):
    return 0.004 < (pixels[..., 0] - pixels[..., 1:].max(2) > 70).mean() < 0.03


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, text):
        self.send_response(status)
        self.send_header("content-type", "text/event-stream" if text.startswith("data") else "application/json")
        self.end_headers()
        self.wfile.write(text.encode())

    def do_GET(self):
        self.reply(200, json.dumps({"data": [self.server.card]}))

    def do_POST(self):
        body, server = json.loads(self.rfile.read(int(self.headers["content-length"]))), self.server
        content = body["messages"][-1]["content"]
        parts = [{"text": content}] if isinstance(content, str) else content
        text = "\n".join(part["text"] for part in parts if "text" in part)
        pictures = [pixels_of(part["image_url"]["url"]) for part in parts if "image_url" in part]
        seen = [*map(has_red, pictures)]
        if not body.get("stream"):
            return self.reply(200, json.dumps({"choices": [], "usage": {"prompt_tokens": 5}}))
        if len(text) > server.context:
            return self.reply(400, json.dumps({"error": {"message": "The maximum context length is exceeded."}}))
        with server.lock:
            if len(server.asked) >= server.budget:
                return self.reply(400, json.dumps({"error": {"message": "Out of credit."}}))
            server.asked.append((text, len(seen)))
            server.bodies.append(body)
        if server.stalls and seen:
            self.reply(200, f"data: {json.dumps({'choices': [{'delta': {'content': 'Half'}}]})}\n\n")
            return self.rfile.read(1)
        choice = {"delta": {"content": "=Something red <b>--> passes." if any(seen) else "An empty yard."}}
        if not seen:
            choice = {"delta": {"content": f"Red things: {count_red(text)}."}}
        elif "yes or no" in text:
            yes = server.judge(text, pictures) if server.judge else (server.odds or (0, 1))[any(seen)]
            word = yes if isinstance(yes, str) else "Yes" if yes > 0.5 else "No"
            choice = {"delta": {"content": word}}
            if isinstance(yes, float):
                top = [{"token": "Yes", "logprob": math.log(yes)}, {"token": "No", "logprob": math.log(1 - yes)}]
                choice["logprobs"] = {"content": [top[word == "No"] | {"top_logprobs": top}]}
        reason = "length" if body.get("max_tokens") == 1 else "stop"
        chunks = [{"choices": [choice]}, {"choices": [{"delta": {}, "finish_reason": reason}]}]
        return self.reply(200, "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks))


def count_red(notes):
    return notes.count("Something red") + sum(map(int, re.findall(r"Red things: (\d+)", notes)))


def scan(server, data, *arguments, status=0):
    done = program.run("scan", *arguments, "--backend", server.url, "--data-dir", data, "--json", here=True)
    assert done.returncode == status, done.stderr
    return done.stderr if status else json.loads(done.stdout)
