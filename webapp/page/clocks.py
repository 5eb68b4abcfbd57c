"""Times of day in a conversation's HTML, beside the seconds."""

from html import escape

from models.media.footage.recordings import say_clock
from models.utils.time_of_day import later, readable
from webapp.http.language import Translator
from webapp.store.conversation import File


def at(file: File | None, seconds: float) -> str:
    """The time of day of a moment in a video, or empty."""
    return readable(later(file.clock, seconds)) if file and file.clock else ""


def beside(file: File | None, seconds: float) -> str:
    return f' <time class="clock">{clock}</time>' if (clock := at(file, seconds)) else ""


def starts(file: File, t: Translator) -> str:
    """When a video starts and how that is known, as plain text."""
    return t(say_clock(file.clock, file.clock_source or "user")) if file.clock else ""


def under_video(file: File, t: Translator) -> str:
    if file.duration is None:  # an earlier version stored it
        return ""
    label, clock = t("Correct") if file.clock else t("Set the time"), readable(file.clock or "", with_date=True)
    return (
        f'<p class="starts">{escape(starts(file, t))} '
        f'<button data-correct="{file.id}" data-clock="{clock}">{label}</button></p>'
    )
