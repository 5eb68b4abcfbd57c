"""Owns the listening process."""

import threading

import psutil

from ..media.loader import CORES, Report
from ..side_process import SideProcess
from ..utils.units import GIB
from .pieces import Job, Piece


def default_model() -> str:
    memory = psutil.virtual_memory().total
    size = "small" if CORES >= 8 and memory >= 15 * GIB else "base" if CORES >= 2 and memory >= 3 * GIB else "tiny"
    return f"openai/whisper-{size}"


class Listener(SideProcess):
    def __init__(self) -> None:
        super().__init__("models.speech.worker", "Whisper")

    def transcribe(self, job: Job, hang_timeout: float, cancelled: threading.Event, report: Report) -> Piece:
        piece: Piece = self.call(job, hang_timeout, cancelled, report)
        return piece
