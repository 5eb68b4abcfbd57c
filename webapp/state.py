"""What the page and the API share."""

import contextlib
import logging
import threading
from dataclasses import dataclass
from pathlib import Path

from models.errors import UserError
from models.serving.manager import MakeBackend, Manager, make_backend
from models.settings import CACHE, Generation, Serving, Settings
from models.utils.scratch import Scratch
from webapp.auth import closure, database, usage
from webapp.auth.access import NOBODY, Access
from webapp.store.conversation import File
from webapp.store.files import Attachments, Uploads
from webapp.store.history import DATABASE, History
from webapp.store.media_dirs import MediaDirs

SAVED_FILES, UNSAVED_FILES, UPLOADS = "files", "unsaved", "uploads"
OWN_FOLDERS = (SAVED_FILES, UNSAVED_FILES, UPLOADS, CACHE)
log = logging.getLogger("shardchat")


@dataclass(frozen=True)
class Store:
    history: History
    attachments: Attachments
    lasts: bool  # or else a conversation ends with the tab that shows it


class AppState:
    def __init__(self, settings: Settings, serving: Serving, make_backend: MakeBackend = make_backend) -> None:
        self.serving = serving
        self.applying = threading.Lock()  # so that a change of settings starts from what the one before it left
        self.start_notes: list[str] = []  # for operators: which saved settings are not in force, and why
        self.media = MediaDirs(serving.media_dir)
        try:
            self._scratch = Scratch() if serving.no_history else None
            self.folder = (self._scratch.path if self._scratch else serving.data_dir).expanduser().resolve()
            _make_private(self.folder)
        except OSError as error:
            raise UserError(
                f"The data folder {error.filename or serving.data_dir} cannot be used: {error.strerror}. "
                "Choose another --data-dir."
            ) from None
        for data in (self.folder, serving.data_dir.expanduser()):  # they differ with --no-history
            self.media.keep_private(data / name for name in (*OWN_FOLDERS, DATABASE, database.FILE))
        self.access = Access(serving, self.folder)
        closure.check(serving.data_dir.expanduser(), roster := self.access.roster.value)
        self.uploads = Uploads(self.folder / UPLOADS)
        self.unsaved = self.saved = Store(History(None), Attachments(self.folder / UNSAVED_FILES), lasts=False)
        if not serving.no_history:
            self.saved = Store(History(self.folder / DATABASE), Attachments(self.folder / SAVED_FILES), lasts=True)
            if roster.closed:
                closure.record(self.folder, True)
            if strays := self.saved.attachments.conversations() - set(self.saved.history.owners()):
                log.warning(
                    "%s has the attachments of %d conversations that the database does not hold. They are kept.",
                    self.saved.attachments.root,
                    len(strays),
                )
        self.usage = usage.Recorder(self.access.sessions.database)
        self.manager = Manager(settings, make_backend, serving.open_cache())
        self.manager.refusal_of = self.access.refusal_of
        self.loader = self.manager.loader

    def store(self, owner: str) -> Store:
        return self.unsaved if owner == NOBODY else self.saved

    def folder_of(self, owner: str, conversation: str) -> Path:
        return self.store(owner).attachments.folder(owner, conversation)

    def locate(self, owner: str, conversation: str, file: File) -> Path:
        """Where a file's content is. One under --media-dir may have moved since, or its folder have been closed."""
        return self.media.find(file.url, file.name) if file.url else self.folder_of(owner, conversation) / file.id

    def remove_derived(self, owner: str, conversation: str) -> None:
        """Once a conversation is deleted: its files, and all that is cached for it and for its scans."""
        attachments = self.store(owner).attachments
        self.manager.forget({conversation, *attachments.scopes(owner, conversation)})
        attachments.remove_all(owner, conversation)

    def generation(self, **changes: object) -> Generation:
        """The configured values, with one request's changes."""
        configured = self.manager.settings.generation
        wanted = configured.replace(**changes)
        return wanted.within(configured) if self.serving.lock_settings else wanted

    def close(self) -> None:
        self.manager.close()
        self.usage.close()
        if self._scratch:
            self._scratch.close()


def _make_private(folder: Path) -> None:
    """Other people use this machine. A folder that holds other things too keeps its own permissions."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    for name in (SAVED_FILES, UNSAVED_FILES, UPLOADS):
        (folder / name).mkdir(mode=0o700, exist_ok=True)
    present = list(folder.iterdir())
    ours = [path for path in present if path.name in OWN_FOLDERS or path.name.startswith((DATABASE, database.FILE))]
    for path in [*ours, *[folder] * (ours == present)]:
        with contextlib.suppress(PermissionError):  # it belongs to another user, as a container's volume may
            path.chmod(path.stat().st_mode & 0o700)
