"""What a data folder holds of one owner: conversations, their files, uploads, settings and cached results."""

from pathlib import Path

from models.errors import UserError
from models.output import writing
from models.settings import CACHE
from models.utils.cache import Cache
from webapp.auth.access import BROWSER
from webapp.store.files import Attachments, Uploads
from webapp.store.folder import SAVED_FILES, UPLOADS
from webapp.store.history import DATABASE, History, preferences_row


def exist(folder: Path, owner: str) -> bool:
    if not (folder / DATABASE).exists():
        return False
    history = History(folder / DATABASE)
    return bool(history.titles(owner, 1) or history.settings(preferences_row(owner)))


def of_browsers(folder: Path) -> dict[str, str]:
    """The owner of each conversation that belongs to a browser and not to a person, by its id."""
    owners = History(folder / DATABASE).owners() if (folder / DATABASE).exists() else {}
    return {conversation: owner for conversation, owner in owners.items() if owner.startswith(BROWSER)}


def hand_over(folder: Path, owners: dict[str, str], new: str) -> None:
    """Gives these conversations to another owner. If they had one owner, that one's settings go with them."""
    history, attachments = History(folder / DATABASE), Attachments(folder / SAVED_FILES)
    for conversation, old in owners.items():
        with writing(attachments.folder(new, conversation)):
            attachments.hand_over(old, new, conversation)  # first, so that another try finds what is left to do
        history.set_owner(conversation, new)
    if len(earlier := {*owners.values()}) == 1:
        history.rename_settings(preferences_row(earlier.pop()), preferences_row(new))


def delete(folder: Path, owner: str) -> int:
    """Returns how many conversations there were."""
    titles = History(folder / DATABASE).titles(owner) if exist(folder, owner) else []
    scopes = {owner, *(one.id for one in titles), *Attachments(folder / SAVED_FILES).scopes(owner)}
    if not (cache := Cache(folder / CACHE)).forget(scopes):
        raise UserError(
            "{path} cannot be deleted: {cause}. Put that right, and purge again.",
            path=cache.folder,
            cause=cache.failure,
        )
    count = History(folder / DATABASE).delete_all(owner, preferences_row(owner)) if exist(folder, owner) else 0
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
