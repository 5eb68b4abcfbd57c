"""A web server on loopback that gives one file, and lists the paths of all its requests."""

import contextlib
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Host(ThreadingHTTPServer):
    daemon_threads = True

    def __init__(self, content):
        super().__init__(("127.0.0.1", 0), Handler)
        self.content, self.asked = content, []
        self.address = f"127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def parse_request(self):
        if is_valid := super().parse_request():
            self.server.asked.append(self.path)
        return is_valid

    def do_GET(self):
        route, _, target = self.path.partition("?")
        self.send_response({"/go": 302, "/loop": 302, "/missing": 404}.get(route, 200))
        self.send_header("location", target or "/loop")
        self.end_headers()
        with contextlib.suppress(OSError):  # the client has left
            while route in ("/endless", "/trickle"):
                self.wfile.write(b"x" * (65536 if route == "/endless" else 1))
                time.sleep(0.002)
            self.wfile.write(self.server.content)
