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


def surroundings(configured: dict[str, Any]) -> dict[str, Any]:
    """What is configured, over a Space's defaults and under Gradio's own variables."""
    on_space = os.environ.get("SPACE_ID") or os.environ.get("SYSTEM") == "spaces"
    gradios = {name: os.environ[variable] for name, variable in GRADIO_VARIABLES.items() if os.environ.get(variable)}
    return (DEFAULTS if on_space else {}) | configured | gradios
