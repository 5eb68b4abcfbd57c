"""What a data folder holds of one owner: conversations, their files, uploads, settings and cached results."""

from pathlib import Path

from models.errors import UserError
from models.settings import CACHE
from models.utils.cache import Cache
from webapp.auth.access import BROWSER
from webapp.store.files import SAVED_FILES, UPLOADS, Attachments, Uploads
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
    history = History(folder / DATABASE)
    for conversation in owners:
        history.set_owner(conversation, new)
    if len(earlier := {*owners.values()}) == 1:
        history.rename_settings(preferences_row(earlier.pop()), preferences_row(new))


def delete(folder: Path, owner: str) -> int:
    """Returns how many conversations there were."""
    titles = History(folder / DATABASE).titles(owner) if exist(folder, owner) else []
    attachments = Attachments(folder / SAVED_FILES)
    scopes = {owner, *attachments.scopes(owner)}
    for title in titles:
        scopes |= {title.id, *attachments.scopes(conversation=title.id)}
    if not (cache := Cache(folder / CACHE)).forget(scopes):
        raise UserError(
            "{path} cannot be deleted: {cause}. Put that right, and purge again.",
            path=cache.folder,
            cause=cache.failure,
        )
    try:
        for title in titles:  # first, since only the database tells where a claimed conversation's files are
            attachments.remove_all(title.id)
        count = History(folder / DATABASE).delete_all(owner, preferences_row(owner)) if exist(folder, owner) else 0
        attachments.remove_owner(owner)
    except OSError as error:
        raise UserError(
            "{path} cannot be deleted: {cause}. Put that right, and purge again.",
            path=error.filename,
            cause=error.strerror,
        ) from None
    Uploads(folder / UPLOADS).discard_all(owner)
    return count
