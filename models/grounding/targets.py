"""Which of the pictures that a model saw its coordinates are for. Qwen's forms have no place to say so."""

import bisect
import re

from ..conversation import Attachment, Message, Request
from ..results import Shown
from .syntax import Mark

ORDINALS = ("first", "second", "third", "fourth", "fifth", "sixth", "seventh", "eighth", "ninth")
CHINESE_DIGITS = "一二三四五六七八九"
PICTURE = "(?:picture|image|photo|page)"
MENTION = re.compile(
    rf"\b{PICTURE}[ _#]?(\d{{1,4}})\b|\b({'|'.join(ORDINALS)}) {PICTURE}\b"
    rf"|第 ?(\d{{1,4}}|[{CHINESE_DIGITS}]) ?[张幅页]|图片? ?(\d{{1,4}})(?!\d)",
    re.IGNORECASE | re.ASCII,
)


def question_of(request: Request) -> Message[Attachment]:
    return next((one for one in reversed(request.messages) if one.role == "user"), request.messages[-1])


class Targets:
    """A mark is for the picture that the answer last named before it, else the question's, else the latest."""

    def __init__(self, request: Request, media: list[Shown], answer: str) -> None:
        question, self._media = question_of(request), media
        self._names = [file.name for file in request.attachments]
        self._new = [one for one in media if one.index >= len(self._names) - len(question.attachments)]
        self._mentions = self._mentioned(answer)
        asked = {shown for _, shown in self._mentioned(question.text)}
        self._default = asked.pop() if len(asked) == 1 else media[-1]

    def of(self, mark: Mark) -> Shown:
        if mark.picture is not None and (numbered := self._numbered(mark.picture)):
            return numbered
        earlier = bisect.bisect_right(self._mentions, mark.position, key=lambda mention: mention[0])
        return self._mentions[earlier - 1][1] if earlier else self._default

    def is_plain(self, shown: Shown) -> bool:
        """Whether nobody could think that another picture was meant."""
        return [shown] in (self._media, self._new)

    def _numbered(self, number: int) -> Shown | None:
        """Counted among the question's own pictures if it has several, and else among the conversation's."""
        among = self._new if len(self._new) >= max(2, number) else self._media
        if paged := [one for one in among if one.page == number]:
            return paged[-1]
        return among[number - 1] if 1 <= number <= len(among) else None

    def _mentioned(self, text: str) -> list[tuple[int, Shown]]:
        mentions = []
        for found in MENTION.finditer(text):
            word = next(filter(None, found.groups())).lower()
            words = ORDINALS if word in ORDINALS else CHINESE_DIGITS
            if shown := self._numbered(int(word) if word.isdecimal() else words.index(word) + 1):
                mentions.append((found.start(), shown))
        for shown in self._media:
            if not shown.page and "." in (name := self._names[shown.index]):
                pattern = rf"(?<![A-Za-z0-9_-]){re.escape(name)}"
                mentions += [(found.start(), shown) for found in re.finditer(pattern, text)]
        return sorted(mentions, key=lambda mention: mention[0])
