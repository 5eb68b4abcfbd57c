"""A worker without a model, which goes wrong as a question tells it to."""

import os
import queue
import threading
import time
from types import SimpleNamespace

from models.conversation import Progress
from models.engine.worker import Heartbeat
from models.process import report_to_parent
from models.results import Reply
from models.thinking import Thinking

FAULT = RuntimeError("CUDA error: an illegal memory access")


class Worker:
    def __init__(self):
        self.heartbeat = Heartbeat([], 0.0)
        self.requests = queue.SimpleQueue()
        self.engine = SimpleNamespace(cancel=lambda _: None, forget=lambda _: None)
        threading.Thread(target=self._beat, daemon=True).start()

    def _beat(self):
        while self.heartbeat:
            report_to_parent(self.heartbeat)
            time.sleep(0.05)

    def load(self, settings, gpus, kernel_fault, allowance):
        trouble, _, stages = str(settings.model).partition(" in ")
        for stage, is_tried in (("kernels", not kernel_fault), ("capture", settings.graphs == "auto")):
            if is_tried and stage in stages:
                report_to_parent(Progress(stage, 0, 6))
                if trouble == "fault":
                    raise FAULT
                os._exit(1) if trouble == "die" else time.sleep(60)
        return SimpleNamespace(
            model="scripted",
            notes=[],
            on_cpu=False,
            graphs=settings.graphs == "auto",
            revision=None,
            dtype="float32",
            quantize="none",
            shape=SimpleNamespace(context=4096),
            architecture="",
            fingerprint="",
            kernel_fault=kernel_fault,
            thinking=Thinking(),
        )

    def submit(self, number, request, has_scorer):
        self.requests.put((number, request))

    def run(self):
        while True:
            number, request = self.requests.get()
            match request.messages[-1].text:
                case "fault":
                    raise FAULT
                case "die":
                    os._exit(1)
                case "fall silent":
                    self.heartbeat = None
                case "stick in a step":
                    self.heartbeat = Heartbeat([], 1000)
                case _:
                    report_to_parent((number, Reply(text=str(os.getpid()), completion_tokens=1)))
