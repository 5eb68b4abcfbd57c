"""The words that a model was given of its videos, under its answer and in an export."""

import itertools
from collections.abc import Iterator
from html import escape

from models.conversation import Spoken
from models.speech.prompt import as_text
from models.utils.units import format_time
from webapp.http.language import Translator
from webapp.page import clocks
from webapp.store.conversation import Entry, File


def as_html(entry: Entry, files: list[File], t: Translator) -> str:
    """`files` are those of the conversation, in order. A time plays its video from there."""

    def line(file: File, words: Spoken) -> str:
        clock = format_time(words.start)
        return (
            f'<li><button data-play="video-{file.id}" data-time="{words.start}" '
            f'aria-label="{t("Play from {time}", time=clock)}">{clock}</button>{clocks.beside(file, words.start)}'
            f'<span dir="auto">{escape(words.text)}</span></li>'
        )

    return "".join(
        f'<details class="heard"><summary>{escape(_heading(file, t))}</summary>'
        f"<ol>{''.join(line(file, one) for one in words)}</ol></details>"
        for file, words in by_video(entry, files)
    )


def as_texts(entry: Entry, files: list[File], t: Translator) -> list[tuple[str, str]]:
    """For each video, a heading as HTML and the words as the model got them, each after its time of day."""
    return [
        (
            escape(_heading(file, t)),
            "".join(f"{clocks.at(file, one.start)} {as_text([one])}".lstrip() for one in words)[:-1],
        )
        for file, words in by_video(entry, files)
    ]


def _heading(file: File, t: Translator) -> str:
    return f"{t('What is said')} · {file.name}"


def by_video(entry: Entry, files: list[File]) -> Iterator[tuple[File, list[Spoken]]]:
    for index, words in itertools.groupby(entry.reply.transcript if entry.reply else [], lambda one: one.index):
        yield files[index], list(words)
