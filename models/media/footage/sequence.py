"""Puts the times of day of a conversation's videos beside the seconds in a reply."""

from collections.abc import Mapping
from typing import Any

from ...utils.time_of_day import later
from .recordings import Recording


def with_times(fields: dict[str, Any], recordings: Mapping[int, Recording]) -> dict[str, Any]:
    """The fields of `ask --json`, with each video's place and times of day beside its seconds.

    `recordings` are by their file's index in the conversation. Lone videos with no time of day add nothing.
    """

    def shown(media: dict[str, Any], one: Recording) -> dict[str, Any]:
        place = {"index": media["index"], "file": one.file, "offset": one.start}
        times = [later(one.clock, time) for time in media["timestamps"] if one.clock]
        return place | {"clock": later(one.clock, 0), "clock_source": one.clock_source, "clocks": times}

    def spoken(words: dict[str, Any]) -> dict[str, Any]:
        if not (one := recordings.get(words["index"])) or not one.clock:
            return words
        return words | {"clock_start": later(one.clock, words["start"]), "clock_end": later(one.clock, words["end"])}

    if not any(one.clock or one.start for one in recordings.values()):
        return fields
    videos = [shown(media, recordings[media["index"]]) for media in fields["media"] if media["index"] in recordings]
    return fields | {"videos": videos, "transcript": [*map(spoken, fields.get("transcript", []))]}
