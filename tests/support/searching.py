"""A server that searches a folder with the tiny index model, and has a Watchman confirm what it finds."""

import contextlib

from models.serving.manager import make_backend
from tests.support.scripted import InProcess
from tests.support.watchman import Watchman


@contextlib.contextmanager
def search_server(media, checkpoint):
    """Gives the server and its model. Its data folder lies beside `media`."""
    flags = {"media_dir": (media,), "index_model": str(checkpoint("siglip"))}
    with Watchman() as mock, InProcess(media.parent / "data", make_backend, backend=mock.url, **flags) as server:
        yield server, mock
