"""What the local backend and its worker say to each other, besides `(number, event)` for a request's events."""

from dataclasses import dataclass, field
from pathlib import Path

from ..conversation import Request
from ..hardware.cards import Usage
from ..placement.plan import Plan
from ..settings import Settings


@dataclass
class Load:
    settings: Settings
    gpus: list[int] | None
    kernel_fault: str = ""  # what became of an earlier worker that tried the kernels
    fixed_folders: list[Path] = field(default_factory=list)  # as the server's MediaLoader has them


@dataclass
class Ask:
    number: int
    request: Request


@dataclass
class Cancel:
    number: int


@dataclass
class Promote:
    draft: str


@dataclass
class Forget:
    scopes: frozenset[str]


@dataclass
class Ready:
    plan: Plan


@dataclass
class Heartbeat:
    usage: list[Usage] = field(default_factory=list)
    step_seconds: float = 0.0  # how long the engine has been at its present step, or the driver has not answered


@dataclass
class Fault:
    reason: str
