"""Which notes the page folds away: those that only say that a thing was done as asked. Any other note is shown."""

from collections.abc import Sequence

from models.media.fit.documents import PAGES_LEFT_OUT
from models.utils.i18n import Text

# How the template of each begins.
ROUTINE = (
    "Sampled {count} frames",
    "The frames of '{name}' were chosen by the question",
    "Time of day:",
    "The range {typed} was read as times of day",
    "The model was shown one frame of",
    "The model was shown only the part",
    "The model was shown page",
    "The words of '{name}' come from",
    "The words of '{name}' were transcribed by",
    "Going by the model's name",
)


def split(notes: Sequence[str]) -> tuple[list[str], list[str]]:
    """Those to show, and those to fold."""
    shown: list[str] = []
    folded: list[str] = []
    for note, following in zip(notes, [*notes[1:], ""], strict=False):
        is_routine = Text(note).template.startswith(ROUTINE) and not following.startswith(PAGES_LEFT_OUT)
        (folded if is_routine else shown).append(note)
    return shown, folded
