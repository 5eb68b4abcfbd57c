"""Speaks the worker's protocol without a model, and goes wrong as a question tells it to."""

import contextlib
import os
import threading
import time
from types import SimpleNamespace

from models.conversation import Progress, Reply
from models.engine.protocol import Fault, Heartbeat, Ready
from models.thinking import Thinking
from models.utils.process import parent_channel

channel, heartbeat = parent_channel(), Heartbeat()


def beat():
    while heartbeat:
        channel.send(heartbeat)
        time.sleep(0.05)


threading.Thread(target=beat, daemon=True).start()
order = channel.read()
settings, (trouble, _, stages) = order.settings, str(order.settings.model).partition(" in ")
for stage, is_tried in (("kernels", not order.kernel_fault), ("capture", settings.graphs == "auto")):
    if is_tried and stage in stages:
        channel.send(Progress(stage, 0, 6))
        if trouble == "fault":
            channel.send(Fault("CUDA error: an illegal memory access"))
        os._exit(1) if trouble == "die" else time.sleep(60)
plan = SimpleNamespace(model="scripted", notes=[], on_cpu=False, graphs=settings.graphs == "auto", revision=None)
plan.dtype, plan.quantize, plan.shape = "float32", "none", SimpleNamespace(context=4096)
plan.architecture, plan.fingerprint, plan.kernel_fault = "", "", order.kernel_fault
plan.thinking = Thinking()
channel.send(Ready(plan))
with contextlib.suppress(EOFError):
    while ask := channel.read():
        match ask.request.messages[-1].text:
            case "fault":
                channel.send(Fault("CUDA error: an illegal memory access"))
            case "die":
                os._exit(1)
            case "fall silent":
                heartbeat = None
            case "stick in a step":
                heartbeat = Heartbeat(step_seconds=1000)
            case _:
                channel.send((ask.number, Reply(str(os.getpid()), completion_tokens=1)))
os._exit(0)
