"""Tells whether one model's tokens mean the same to another, as they must if it is to draft for it."""

import contextlib

from tokenizers import Tokenizer

from ..errors import UserError
from .base import Family

MOST_EXTRA = 1024  # tokens that only one of the two has: control tokens, and the rows by which a head is padded


def check_same_tokenizer(family: Family, drafter: Family) -> None:
    """Compares the tokens where both tokenizers are at hand, and else only their numbers."""
    ours, theirs = _tokens(family), _tokens(drafter)
    if ours and theirs:
        has_conflict = any(theirs.get(number, token) != token for number, token in ours.items())
        differs = has_conflict or abs(len(ours) - len(theirs)) > MOST_EXTRA
    else:
        differs = abs(family.text.vocab_size - drafter.text.vocab_size) > MOST_EXTRA
    if differs:
        raise UserError(
            "{drafter} cannot draft for {model}, since it has another tokenizer.[ Give {@draft} a smaller model of the"
            " same family, or leave it out.]",
            drafter=drafter.name,
            model=family.name,
        )


def _tokens(family: Family) -> dict[int, str]:
    tokenizer = getattr(family, "tokenizer", None)
    folder = family.text_checkpoint.folder or family.text_checkpoint.snapshot
    if tokenizer is None and folder:
        with contextlib.suppress(Exception):  # which is all that this library raises. Loading names a damaged file
            tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    return {} if tokenizer is None else {number: token for token, number in tokenizer.get_vocab().items()}
