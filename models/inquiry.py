"""A short-lived process that calls one function for `gpus.inquire`, and sends back what it gives."""

import importlib

from models.errors import UserError
from models.process import parent_channel

if __name__ == "__main__":
    channel = parent_channel()
    module, function, arguments = channel.read()
    try:
        channel.send(getattr(importlib.import_module(module), function)(*arguments))
    except UserError as refusal:
        channel.send(refusal)
