"""An OpenAI-compatible server on loopback that records what it is sent, and behaves as a test tells it to."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class StandIn(ThreadingHTTPServer):
    """The last message's text chooses the behaviour: "hang", "cut", a status such as "429", or else an answer.

    `video` is what it does with a `video_url`: "takes", "refuses", "ignores" or "crashes". As vLLM 0.36, it
    "distrusts" a request that says how to sample one.
    As the `owner` "vllm" it counts a token for each character, and refuses what would outgrow its `context`.
    """

    request_queue_size = 128

    def __init__(self, video="takes", models=("only",), owner="someone", context=8192, port=0, key="secret"):
        super().__init__(("127.0.0.1", port), Handler)
        self.owner, self.context, self.key, self.refusals = owner, context, key, 0
        self.video, self.models, self.streams = video, models, []
        self.deltas, self.is_strict = [{"content": "Two"}, {"content": " words"}], False  # about unknown fields
        self.logprobs = "gives"  # or "refuses", "refuses with tools" or "ignores"
        self.refused_field, self.answer = "", None  # the second makes a text of a request's body
        self.finish_reason = "stop"
        self.hung_up = threading.Event()
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, text, kind="application/json"):
        self.send_response(status)
        self.send_header("content-type", kind)
        self.end_headers()
        self.wfile.write(text.encode())

    def crash(self):
        """As uvicorn does: a 500 that lets the client keep the connection, which is then dropped."""
        self.wfile.write(b"HTTP/1.1 500 Internal Server Error\r\ncontent-length: 0\r\n\r\n")
        time.sleep(1)

    def do_GET(self):
        if self.headers["authorization"] != f"Bearer {self.server.key}":
            self.reply(401, "{}")
        else:
            card = {"owned_by": self.server.owner, "max_model_len": self.server.context}
            self.reply(200, json.dumps({"data": [{"id": name, **card} for name in self.server.models]}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if "messages" not in body:
            self.reply(404, "{}")
            return
        content, server = body["messages"][-1]["content"], self.server
        has_video = not isinstance(content, str) and any(part["type"] == "video_url" for part in content)
        usage = {"prompt_tokens": 5 + 20 * (has_video and server.video == "takes"), "completion_tokens": 2}
        if server.owner == "vllm":
            usage["prompt_tokens"] += len(content) * isinstance(content, str)
            if usage["prompt_tokens"] + body["max_tokens"] > server.context:
                server.refusals += 1
                message = f"This model's maximum context length is {server.context} tokens."
                self.reply(400, json.dumps({"error": {"message": message}}))
                return
        if has_video and server.video == "distrusts" and "mm_processor_kwargs" in body:
            self.reply(400, json.dumps({"error": {"message": "Per-request mm_processor_kwargs are disabled"}}))
            return
        server.streams += [body] * body.get("stream", False)
        if server.is_strict and "chat_template_kwargs" in body:
            self.reply(400, json.dumps({"error": {"message": "Unrecognized argument: chat_template_kwargs"}}))
        elif server.refused_field in body:
            self.reply(400, json.dumps({"error": {"message": f"Unrecognized argument: {server.refused_field}"}}))
        elif body.get("logprobs") and server.logprobs in ("refuses", "refuses with tools" * ("tools" in body)):
            self.reply(422, json.dumps({"detail": "Unsupported fields in the request"}))
        elif has_video and server.video == "refuses":
            self.reply(400, json.dumps({"error": {"message": "no video here"}}))
        elif has_video and server.video == "crashes":
            self.crash()
        elif not body.get("stream"):
            self.reply(200, json.dumps({"choices": [], "usage": usage}))
        elif content == "hang":
            self.rfile.read(1)
            server.hung_up.set()
        elif isinstance(content, str) and content.isdigit():
            self.reply(int(content), json.dumps({"error": {"message": "The maximum context length is 8192."}}))
        else:
            deltas = [{"content": server.answer(body)}] if server.answer else server.deltas
            chunks = [{"choices": [{"delta": delta}]} for delta in deltas]
            for chunk in chunks if body.get("logprobs") and server.logprobs != "ignores" else ():
                own = {"token": chunk["choices"][0]["delta"].get("content", ""), "logprob": -0.5}
                top = [{"token": "No", "logprob": -2.0, "bytes": [78, 111]}, own]
                chunk["choices"][0]["logprobs"] = {"content": [own | {"top_logprobs": top}]}
            chunks += [{"choices": [{"delta": {}, "finish_reason": server.finish_reason}], "usage": usage}] * (
                content != "cut"
            )
            self.reply(200, "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks), "text/event-stream")
