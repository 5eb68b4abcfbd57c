"""What the page and the API share."""

import asyncio
import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from models.conversation import Attachment
from models.errors import UserError
from models.notes import Text
from models.results import Reply
from models.serving.answer import Answer
from models.serving.manager import MakeBackend, Manager, make_backend
from models.serving.pool import Pool
from models.settings import Generation, Serving, Settings
from models.tasks.watch.options import WatchOptions
from models.tasks.watch.watcher import Watch
from models.utils.scratch import Scratch
from webapp.auth import database, usage
from webapp.auth.access import NOBODY, Access
from webapp.auth.accounts import check_not_lost, record_closed
from webapp.store.conversation import File
from webapp.store.files import (
    FILE_FOLDERS,
    OWN_FOLDERS,
    SAVED_FILES,
    UNSAVED_FILES,
    UPLOADS,
    Attachments,
    Store,
    Uploads,
    make_private,
)
from webapp.store.history import DATABASE, History
from webapp.store.media_dirs import MediaDirs

log = logging.getLogger("shardchat")


@dataclass(frozen=True)
class ApplyOutcome:
    """What came of an operator's change of the settings."""

    is_applied: bool
    problem: str = ""


class AppState:
    def __init__(self, settings: Settings, serving: Serving, make_backend: MakeBackend = make_backend) -> None:
        self.serving = serving
        self.applying = threading.Lock()  # so that a change of settings starts from what the one before it left
        self.latest_applies: dict[str, asyncio.Future[ApplyOutcome]] = {}  # by the panel's tab
        self.start_notes: list[Text] = []  # for operators: which saved settings are not in force, and why
        self.watch: Watch | None = None
        self.watched_folders: list[Path] = []
        self.media = MediaDirs(serving.media_dir)
        try:
            self._scratch = Scratch() if serving.no_history else None
            self.folder = (self._scratch.path if self._scratch else serving.data_dir).expanduser().resolve()
            make_private(self.folder, database.FILE)
        except OSError as error:
            raise UserError(
                f"The data folder {error.filename or serving.data_dir} cannot be used: {error.strerror}. "
                "Choose another --data-dir."
            ) from None
        for data in (self.folder, serving.data_dir.expanduser()):  # they differ with --no-history
            self.media.keep_private(data / name for name in (*OWN_FOLDERS, DATABASE, database.FILE))
        self.access = Access(serving, self.folder)
        roster = self.access.roster.value
        check_not_lost(serving.data_dir.expanduser(), roster)
        self.uploads = Uploads(self.folder / UPLOADS)
        self.unsaved = self.saved = Store(History(None), Attachments(self.folder / UNSAVED_FILES), lasts=False)
        if not serving.no_history:
            history = History(self.folder / DATABASE, self._duration_of)
            self.saved = Store(history, Attachments(self.folder / SAVED_FILES, history.owner_of), lasts=True)
            if roster.closed:
                record_closed(self.folder, True)
            if strays := self.saved.attachments.conversations() - set(self.saved.history.owners()):
                log.warning(
                    "%s has the attachments of %d conversations that the database does not hold. They are kept.",
                    self.saved.attachments.root,
                    len(strays),
                )
        self.observers: list[Callable[[Manager, Answer, Reply | UserError], None]] = []  # of every model's answers
        self.models = Pool(settings, make_backend, serving.open_cache(), self._prepare)
        self.manager = self.models.default
        self.usage = usage.Recorder(self.access.sessions.database, lambda: self.models.answers)
        self.loader = self.manager.loader
        self.loader.fixed_folders = [self.folder / name for name in FILE_FOLDERS]

    def _prepare(self, manager: Manager) -> None:
        def tell(answer: Answer, outcome: Reply | UserError) -> None:
            for observer in self.observers:
                observer(manager, answer, outcome)

        manager.admission.refusal_of = self.access.refusal_of
        manager.admission.is_locked = self.serving.lock_settings
        manager.admission.observers.append(tell)

    def begin_watching(self, options: WatchOptions) -> None:
        """The log says that an event came, and only the page and the notifications say what it was."""
        watch = self.watch = Watch(self.manager, options, self.generation(), lambda note: log.warning("%s", note), True)
        watch.start()
        self.watched_folders = [feed.folder for feed in watch.feeds]

        def follow() -> None:
            try:
                for event in watch.events():
                    log.info("camera=%r event=%s", event.camera, event.event)
            except UserError as error:
                log.error("The cameras are no longer watched. %s", error)

        threading.Thread(target=follow, daemon=True).start()

    def store(self, owner: str) -> Store:
        return self.unsaved if owner == NOBODY else self.saved

    def owner_now(self, owner: str, conversation: str) -> str:
        """Who has a conversation that `owner` had, since `users claim` may come at any moment."""
        return self.store(owner).history.owner_of(conversation) or owner

    def is_with(self, asker: str, owner: str, conversation: str) -> bool:
        """Whether work that `owner` began is the asker's. The database is read only if the two differ."""
        return asker == owner or asker == self.owner_now(owner, conversation)

    def folder_of(self, owner: str, conversation: str) -> Path:
        return self.store(owner).attachments.folder(owner, conversation)

    def locate(self, owner: str, conversation: str, file: File) -> Path:
        """Where a file's content is. One under --media-dir may have moved since, or its folder have been closed."""
        if file.url:
            return self.media.find(file.url, file.name)
        return file.draft_path or self.folder_of(owner, conversation) / file.id

    def attachment(self, owner: str, conversation: str, file: File) -> Attachment:
        return Attachment(self.locate(owner, conversation, file), file.name, file.selection)

    def attachment_or_error(self, owner: str, conversation: str, file: File) -> Attachment | UserError:
        """Returns the error of a file that a recorder has deleted meanwhile, since a scan or a search goes on."""
        try:
            return self.attachment(owner, conversation, file)
        except UserError as error:
            return error

    def _duration_of(self, owner: str, conversation: str, file: File) -> float:
        whole = Attachment(self.locate(owner, conversation, file), file.name)
        return self.loader.open(0, whole, threading.Event(), user=owner).source.duration

    def remove_derived(self, owner: str, conversation: str) -> None:
        """Removes a deleted conversation's files, and all that is cached for it and for its scans."""
        attachments = self.store(owner).attachments
        self.models.forget({conversation, *attachments.scopes(conversation=conversation)})
        attachments.remove_all(conversation)

    def generation(self, **changes: object) -> Generation:
        """The configured values, with one request's changes."""
        return self.allowed(self.manager.settings.generation.replace(**changes))

    def allowed(self, wanted: Generation) -> Generation:
        """As much of what is wanted as --lock-settings allows."""
        return wanted.within(self.manager.settings.generation) if self.serving.lock_settings else wanted

    def close(self) -> None:
        if self.watch:
            self.watch.close()
        self.models.close()
        self.usage.close()
        if self._scratch:
            self._scratch.close()
