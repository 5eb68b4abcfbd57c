"""Says what a model was shown of an attachment."""

from ...utils.i18n import Text
from ...utils.units import format_time
from .. import selection
from ..source import Media, View
from . import documents, sampling


def describe_turn(views: list[View], latest: list[Media], resampled: bool) -> list[str]:
    """What is new to the model: the latest attachments, or all of them if the earlier ones had to shrink.

    Every reply says which pages the model has of a document that it lacks some of.
    """
    notes: list[str] = (
        [Text("Earlier attachments were sampled again, more coarsely, to make room.")] if resampled else []
    )
    told = [view for view in views if resampled or view.media in latest or documents.is_partial(view)]
    return notes + [note for view in told for note in describe(view)]


def describe(view: View) -> list[str]:
    name, times = view.media.attachment.name, view.timestamps
    notes: list[str] = []
    if view.kind == "video":
        notes.append(
            Text(
                "Sampled {count} frames of '{name}' at {width}x{height}, from {start} to {end}.",
                count=len(times),
                name=name,
                width=view.width,
                height=view.height,
                start=format_time(times[0]),
                end=format_time(times[-1]),
            )
        )
    elif times:
        notes.append(
            Text(
                "This model takes one picture, so it was shown the middle frame of '{name}', at {start}.",
                name=name,
                start=format_time(times[0]),
            )
        )
    if view.pages:
        notes += documents.describe(view)
    elif view.media.attachment.pages:
        notes.append(Text("'{name}' has no pages to choose from, so the choice of pages was not applied.", name=name))
    return notes + sampling.describe(view) + describe_source(view.media) + selection.describe_shrinking(view)


def describe_source(media: Media) -> list[str]:
    source, name = media.source, media.attachment.name
    notes = selection.describe(media)
    if source.breaks:
        notes.append(
            Text("The clock of '{name}' restarts or jumps, so its times count only what was recorded.", name=name)
        )
    if source.cut_off:
        notes.append(
            Text(
                "'{name}' is cut off at {duration}, and was used up to there.",
                name=name,
                duration=format_time(source.duration),
            )
        )
    return notes
