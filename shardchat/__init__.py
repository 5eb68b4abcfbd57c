"""Ask a vision-language model about videos and pictures, on whatever GPUs you have.

    with shardchat.load("Qwen/Qwen2-VL-7B-Instruct", gpus="0,1") as model:
        print(model.ask("What happens?", "clip.mp4").text)

docs/python.md is the manual.
"""

import os
import sys

# Installed, `models/` lies inside this package. In a checkout it lies beside it, and is found the same way.
if not os.path.isdir(os.path.join(__path__[0], "models")):
    __path__.append(os.path.dirname(__path__[0]))

from . import _types
from ._chat import Chat, Stream
from ._model import Model, connect, load, plan, suggest
from ._types import (
    Box,
    Cue,
    Event,
    Findings,
    Gap,
    Logprob,
    Match,
    Plan,
    Reply,
    Result,
    Row,
    Run,
    Share,
    Shown,
    Spoken,
    Suggestion,
    Timeline,
    Video,
    Window,
)
from .models import __version__
from .models.errors import UserError as Error

# Results that earlier releases pickled look for their classes in these modules.
sys.modules.update({f"{__name__}.{name}": _types for name in ("_results", "_batch", "_scan", "_search")})

__all__ = [
    "Box",
    "Chat",
    "Cue",
    "Error",
    "Event",
    "Findings",
    "Gap",
    "Logprob",
    "Match",
    "Model",
    "Plan",
    "Reply",
    "Result",
    "Row",
    "Run",
    "Share",
    "Shown",
    "Spoken",
    "Stream",
    "Suggestion",
    "Timeline",
    "Video",
    "Window",
    "__version__",
    "connect",
    "load",
    "plan",
    "suggest",
]
