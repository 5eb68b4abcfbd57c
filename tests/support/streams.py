"""Cameras on loopback, from mediamtx fed by ffmpeg, a receiver of webhooks, and `watch` as a process."""

import base64
import contextlib
import json
import shutil
import socket
import subprocess
import sys
import threading
import time
from datetime import datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np

from tests.support.program import APP, free_port, until

MEDIAMTX = shutil.which("mediamtx") or shutil.which("mediamtx", path=Path(sys.executable).parent)
USER, PASSWORD = "ann", "s3cr@t#pw"
CONFIG = """
logLevel: error
rtspAddress: 127.0.0.1:{port}
rtspTransports: [tcp]
rtmp: no
hls: no
webrtc: no
srt: no
authInternalUsers:
- {{user: any, permissions: [{{action: publish}}]}}
- {{user: {user}, pass: "{password}", permissions: [{{action: read}}]}}
paths:
  all_others:
"""


class Relay(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.port = free_port()
        (config := folder / "mediamtx.yml").write_text(CONFIG.format(port=self.port, user=USER, password=PASSWORD))
        self.callback(subprocess.Popen([MEDIAMTX, config], cwd=folder, stdout=subprocess.DEVNULL).kill)
        until(lambda: is_listening(self.port))

    def url(self, name, password=PASSWORD):
        return f"rtsp://{USER}:{password}@127.0.0.1:{self.port}/{name}"

    def camera(self, name, **how):
        live = LiveCamera(["-f", "rtsp", "-rtsp_transport", "tcp", f"rtsp://127.0.0.1:{self.port}/{name}"], **how)
        self.callback(live.close)
        until(lambda: self.has(name))
        return live

    def has(self, name):
        with socket.create_connection(("127.0.0.1", self.port)) as asking:
            secret = base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()
            head = f"DESCRIBE rtsp://127.0.0.1:{self.port}/{name} RTSP/1.0\r\nCSeq: 1\r\nAuthorization: Basic {secret}"
            asking.sendall(f"{head}\r\n\r\n".encode())
            return b" 200 " in asking.recv(100)


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class LiveCamera:
    """Films a noisy yard in real time into ffmpeg."""

    def __init__(self, output, size=(320, 180), rate=10, codec=("-c:v", "libx264", "-tune", "zerolatency", "-g", "20")):
        self.size, self.rate, self.shown_until, self.is_frozen = size, rate, 0.0, False
        source = ["-f", "rawvideo", "-pix_fmt", "rgb24", "-s", "{}x{}".format(*size), "-r", str(rate), "-i", "-"]
        quick = ["-preset", "ultrafast", "-pix_fmt", "yuv420p"] if "libx264" in codec else []
        self._command = ["ffmpeg", "-v", "quiet", "-probesize", "32", *source, *codec, *quick, *output]
        self.connect()

    def connect(self):
        self.process = subprocess.Popen(self._command, stdin=subprocess.PIPE)
        threading.Thread(target=self._film, args=(self.process,), daemon=True).start()

    def show(self, seconds=2.0):
        """Puts a red square in view, and gives the time."""
        self.shown_until = (now := time.time()) + seconds
        return now

    def _film(self, process):
        (width, height), random = self.size, np.random.default_rng(0)
        yard = np.linspace(80, 150, width)[None, :, None] + np.zeros((height, 1, 3))
        frames = [(yard + random.normal(0, 3, (height, width, 1))).astype(np.uint8) for _ in range(7)]
        side, began = round((width * height / 100) ** 0.5), time.monotonic()
        with contextlib.suppress(OSError, ValueError):
            for number in range(sys.maxsize):
                time.sleep(max(0, began + number / self.rate - time.monotonic()))
                frame = frames[number % len(frames)].copy()
                if time.time() < self.shown_until:
                    frame[height // 2 : height // 2 + side, width // 2 : width // 2 + side] = (200, 40, 40)
                if not self.is_frozen:
                    process.stdin.write(frame.tobytes())
                    process.stdin.flush()

    def close(self):
        self.process.kill()
        self.process.wait()


class Receiver(ThreadingHTTPServer):
    """Keeps each webhook's body with the time at which it came. It refuses the first `failures`."""

    def __init__(self, failures=0):
        receiver, self.failures, self.bodies = self, failures, []

        class Handler(BaseHTTPRequestHandler):
            def log_message(self, *_):
                pass

            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers["content-length"])))
                receiver.failures -= 1
                if receiver.failures < 0:
                    receiver.bodies.append(body | {"at": time.time()})
                self.send_response(200 if receiver.failures < 0 else 500)
                self.end_headers()

        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"json://127.0.0.1:{self.server_port}/hook"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()


class Watching:
    """`events` has the lines of all its runs."""

    def __init__(self, folder, *arguments):
        self._out, self._err = folder / "events.jsonl", folder / "watch.log"
        self._command = [*APP, "watch", *map(str, arguments), "--data-dir", str(folder / "data"), "--json"]
        self.start()

    def start(self, waits=True):
        with self._out.open("a") as out, self._err.open("w") as err:
            self.process = subprocess.Popen(self._command, stdout=out, stderr=err)
        until(lambda: not waits or "Watching" in self.log or self.process.poll() is not None)
        assert self.process.poll() is None, self.log

    @property
    def log(self):
        return self._err.read_text()

    def events(self, kind=None):
        found = [json.loads(line) for line in self._out.read_text().split("\n")[:-1]]
        return [one for one in found if kind in (None, one["event"])]

    def wait_for(self, kind, count=1, seconds=40):
        until(lambda: len(self.events(kind)) >= count or self.process.poll() is not None, seconds)
        assert self.process.poll() is None, self.log
        return self.events(kind)[count - 1]

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.process.terminate()
        try:
            self.process.wait(20)
        finally:
            self.process.kill()


def seconds_of(clock):
    return datetime.fromisoformat(clock).timestamp()
