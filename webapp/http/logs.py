"""The server's log: one line for each event, whatever the names in it hold."""

import json
import logging
import re
from typing import Any

from models.conversation import Sender

LONGEST_NAME = 80


class OneLine(logging.Formatter):
    """Only a traceback has more lines, and those are indented."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        return "".join(one if one.isprintable() else ascii(one)[1:-1] for one in super().formatMessage(record))

    def formatException(self, error: Any) -> str:
        return "\n".join(f"  {line}" for line in super().formatException(error).splitlines())


def configure(level: str) -> None:
    """Libraries stay at warnings, since below that they would log the bodies of requests."""
    handler, number = logging.StreamHandler(), logging.getLevelNamesMapping()[level.upper()]
    handler.setFormatter(OneLine("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    logging.basicConfig(level=max(number, logging.WARNING), handlers=[handler])
    logging.getLogger("shardchat").setLevel(number)


def quoted(value: str) -> str:
    """Quotes a value, so that a space in it cannot start a new log field."""
    value = value[:LONGEST_NAME]
    return value if re.fullmatch(r"[\w.@+:()-]+", value) else json.dumps(value)


def about(sender: Sender) -> str:
    return f"user={quoted(sender.name or '-')} request_id={sender.request_id or '-'}"
