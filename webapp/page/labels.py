"""The words by which the page and the exports name files, their selections and their times. They are plain text."""

import math
from dataclasses import dataclass
from urllib.parse import urlencode

from models.media.footage.recordings import say_clock
from models.results import Reply
from models.serving.answer import was_stopped
from models.utils.time_of_day import later, readable
from models.utils.units import format_time
from webapp.http.language import Translator
from webapp.media.drafts import DraftFile, RangeFields
from webapp.store.conversation import File, Strip

MOST_LISTED = 4


def model_name(model: str) -> str:
    """The last part of a model's id or path."""
    return model.rstrip("/").rpartition("/")[2]


def tenths(seconds: float) -> str:
    return f"{format_time(seconds)}.{int(seconds * 10) % 10}"


def frame_address(source: str, **values: object) -> str:
    """`source` is an attachment's address, or that of `/page/draft`."""
    return f"{source}/frame?{urlencode({name: value for name, value in values.items() if value}, errors='replace')}"


@dataclass(frozen=True)
class Labels:
    t: Translator

    def parts(self, file: File | DraftFile) -> dict[str, str]:
        """Each thing that is chosen of a file, by the name of its chip."""
        selection, parts = file.selection, {}
        if selection.omitted:
            parts["range"] = self.t("outside the time range")
        elif selection.has_range:
            length = file.duration if isinstance(file, File) else math.inf
            end = min(selection.end or math.inf, length)
            parts["range"] = f"{format_time(selection.start or 0)} – {format_time(end) if end < math.inf else ''}"
        if selection.pages:
            parts["pages"] = selection.pages
        if selection.time is not None:
            parts["time"] = self.t("frame at {time}", time=tenths(selection.time))
        if selection.crop:
            parts["crop"] = self.t("part {crop}", crop=str(selection.crop))
        return parts

    def named(self, file: File | DraftFile) -> str:
        """A file's name, with its time range or its pages."""
        parts, selection = self.parts(file), file.selection
        chosen = parts.get("pages") or parts.get("range")
        if isinstance(file, File) and file.clock and selection.has_range:
            ends = (selection.start or 0, min(selection.end or math.inf, file.duration))
            chosen = f"{chosen} · {' – '.join(self.clock_at(file, seconds) for seconds in ends)}"
        return f"{file.name} ({chosen})" if chosen else file.name

    def model_names(self, models: dict[str, str]) -> dict[str, str]:
        """Shortens each model's name to its last part, unless another has the same."""
        endings = [model_name(name) for name in models.values()]
        pairs = zip(models.items(), endings, strict=True)
        names = {key: ending if endings.count(ending) == 1 else name for (key, name), ending in pairs}
        return {key: name or self.t("The default model") for key, name in names.items()}

    def described(self, file: File) -> str:
        """A file's name, with all that was chosen of it."""
        parts, length = self.parts(file), self.t("{count} pages", count=file.pages) if (file.pages or 0) > 1 else ""
        return " · ".join(
            filter(None, [self.named(file), length, parts.get("time"), parts.get("crop"), file.subtitles])
        )

    @staticmethod
    def clock_at(file: File, seconds: float) -> str:
        """The time of day of a moment in a video, or empty."""
        return readable(later(file.clock, seconds)) if file.clock else ""

    def picture(self, file: File) -> str:
        """Labels a picture or a frame that the model was shown."""
        name = file.name if file.selection.time is None else self.frame_time(file)
        return " · ".join(filter(None, [name, self.parts(file).get("crop")]))

    def listed(self, files: list[File], most: int | None = MOST_LISTED) -> str:
        """Names the first few files, each with all that is chosen of it."""
        names = []
        for file in files[:most]:
            parts = self.parts(file)
            names.append(" · ".join(filter(None, [self.named(file), parts.get("time"), parts.get("crop")])))
        if len(names) == len(files):
            return ", ".join(names)
        return self.t("{names} and {count} more", names=", ".join(names), count=len(files) - len(names))

    @staticmethod
    def bounds(typed: RangeFields) -> str:
        return f"{typed.start} – {typed.end}".strip(" –")

    def frame_time(self, frame: File) -> str:
        """Labels a frame with its time on the timeline, its time of day and its camera."""
        time = frame.selection.time or 0.0
        return " · ".join(filter(None, [tenths(frame.offset + time), self.clock_at(frame, time), frame.camera]))

    def starts(self, file: File) -> str:
        """When a video starts and how that is known, or empty."""
        return self.t(say_clock(file.clock, file.clock_source)) if file.clock else ""

    def strip_name(self, strip: Strip, file: File) -> str:
        heading, count = file.name, len(strip.times)
        if count < strip.total:
            heading += " · " + self.t("{count} of its {total} frames", count=count, total=strip.total)
        return heading

    def ending(self, reply: Reply) -> str:
        if was_stopped(reply):
            return self.t("Stopped")
        return self.t("Reached its limit") if reply.finish_reason == "length" else ""

    def figures(self, reply: Reply) -> str:
        t = self.t
        figures = [
            t("first token {seconds:.2f} s", seconds=reply.first_token_seconds),
            t("{rate:.1f} tokens/s", rate=reply.tokens_per_second),
            t("{cached:,} of {total:,} tokens reused", cached=reply.cached_tokens, total=reply.prompt_tokens),
        ]
        if reply.drafted_tokens:
            counts = {"accepted": reply.accepted_tokens, "drafted": reply.drafted_tokens}
            figures.append(t("{accepted:,} of {drafted:,} drafted tokens accepted", **counts))
        return " · ".join(figures) if reply.completion_tokens else ""
