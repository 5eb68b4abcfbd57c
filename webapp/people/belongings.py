"""What a data folder holds of one owner: conversations, their files, uploads and settings."""

from pathlib import Path

from models.errors import UserError
from webapp import saved_settings
from webapp.files import Attachments, Uploads
from webapp.history import History
from webapp.site import DATABASE, SAVED_FILES, UPLOADS


def exist(folder: Path, owner: str) -> bool:
    if not (folder / DATABASE).exists():
        return False
    history = History(folder / DATABASE)
    return bool(history.titles(owner) or history.settings(saved_settings.row_of(owner)))


def delete(folder: Path, owner: str) -> int:
    """Returns how many conversations there were."""
    count = History(folder / DATABASE).delete_all(owner, saved_settings.row_of(owner)) if exist(folder, owner) else 0
    try:
        Attachments(folder / SAVED_FILES).remove_owner(owner)
    except OSError as error:
        raise UserError(
            "{path} cannot be deleted: {cause}. Put that right, and purge again.",
            path=error.filename,
            cause=error.strerror,
        ) from None
    Uploads(folder / UPLOADS).discard_all(owner)
    return count
