"""Makes sending harmless to repeat, for a tab that never got the reply to its first try."""

import hashlib

from models.utils.slots import KeyedLock
from webapp.store.conversation import new_id

_locks = KeyedLock()


class Attempt:
    """The ids follow from a key that the tab chose, so a second try finds the first's work, even after a restart."""

    def __init__(self, owner: str, conversation: str, key: str = "") -> None:
        """With no `conversation`, it begins one."""
        digest = hashlib.sha256(f"{owner} {conversation} {key or new_id()}".encode(errors="replace")).hexdigest()
        self.owner, self.is_new = owner, not conversation
        self.conversation = conversation or digest[:32]
        self.entry = digest[32:]  # the id of the answer or the scan
        self.lock = _locks.take(digest)  # held by each try, from its check to its start
