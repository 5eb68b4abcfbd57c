"""What changes on a Hugging Face Space, which is public and has no command line. Flags and variables still win."""

import os
from typing import Any

DEFAULTS = {
    "host": "0.0.0.0",
    "lock_settings": True,
    "no_history": True,
    "max_upload": "200MiB",
    "max_duration": 600,
    "max_attachments": 4,
    "max_queue": 8,
    "max_new_tokens": 256,
    "max_frames": 8,
    "max_pixels": 512 * 512,
    "time_limit": 180,
}
GRADIO_VARIABLES = {
    "host": "GRADIO_SERVER_NAME",
    "port": "GRADIO_SERVER_PORT",
    "root_path": "GRADIO_ROOT_PATH",
    "share": "GRADIO_SHARE",
}


def surroundings() -> dict[str, Any]:
    """The defaults that the environment implies: a Space's, and those of Gradio's own variables."""
    on_space = os.environ.get("SPACE_ID") or os.environ.get("SYSTEM") == "spaces"
    gradios = {name: os.environ[variable] for name, variable in GRADIO_VARIABLES.items() if os.environ.get(variable)}
    return (DEFAULTS if on_space else {}) | gradios
