"""Says what a model was shown of an attachment."""

from ...notes import Note
from ...utils.units import format_time
from ..source import Media, View
from . import documents, moments, sampling

GRID = 32  # pixels by which a model may round a side down, which is not worth a note


def describe_turn(views: list[View], latest: list[Media], resampled: bool) -> list[Note]:
    """What is new to the model: the latest attachments, or all of them if the earlier ones had to shrink.

    Every reply says which pages the model has of a document that it lacks some of.
    """
    notes: list[Note] = (
        [Note("Earlier attachments were sampled again, more coarsely, to make room.", "resampled")] if resampled else []
    )
    told = [
        view
        for view in views
        if resampled or view.media in latest or documents.is_partial(view) or _is_chosen_anew(view)
    ]
    return notes + [note for view in told for note in describe(view)]


def _is_chosen_anew(view: View) -> bool:
    return bool(view.is_uneven and view.media.attachment.scores and view.media.attachment.scores.nearest)


def describe(view: View) -> list[Note]:
    name, times = view.media.attachment.name, view.timestamps
    notes: list[Note] = []
    if view.kind == "video":
        notes.append(
            Note(
                "Sampled {count} frames of '{name}' at {width}x{height}, from {start} to {end}.",
                "frames_sampled",
                "routine",
                count=len(times),
                name=name,
                width=view.width,
                height=view.height,
                start=format_time(times[0]),
                end=format_time(times[-1]),
            )
        )
    elif view.is_uneven:
        notes.append(
            Note(
                "The model was shown one frame of '{name}', at {time}.",
                "one_frame",
                "routine",
                name=name,
                time=format_time(times[0]),
            )
        )
    elif times:
        notes.append(
            Note(
                "This model takes one picture, so it was shown the middle frame of '{name}', at {start}.",
                "middle_frame",
                "missed",
                name=name,
                start=format_time(times[0]),
            )
        )
    if view.pages:
        notes += documents.describe(view)
    elif view.media.attachment.selection.pages:
        notes.append(
            Note("'{name}' has no pages to choose from, so the choice of pages was not applied.", "no_pages", name=name)
        )
    whole = view.media.source.original
    if whole.other_tracks and whole.track is None:
        note = Note(
            "'{name}' has other video tracks ({count}), such as a rear camera's, which the model was not shown.[ A "
            "scan (`{@scan}`) watches each.]",
            "other_tracks",
            "missed",
            name=name,
            count=len(whole.other_tracks),
        )
        notes.append(note)
    return (
        notes
        + moments.describe(view)
        + sampling.describe(view)
        + describe_source(view.media)
        + _describe_shrinking(view)
    )


def describe_source(media: Media) -> list[Note]:
    source, name = media.source, media.attachment.name
    notes = _describe_cutout(media)
    if source.original.is_preview:
        notes.append(Note("'{name}' is a camera's raw file, so the preview in it was used.", "raw_preview", name=name))
    if source.breaks:
        notes.append(
            Note(
                "The clock of '{name}' restarts or jumps, so its times count only what was recorded.",
                "clock_jumps",
                name=name,
            )
        )
    if source.cut_off:
        notes.append(
            Note(
                "'{name}' is cut off at {duration}, and was used up to there.",
                "file_cut_off",
                "missed",
                name=name,
                duration=format_time(source.duration),
            )
        )
    return notes


def _describe_cutout(media: Media) -> list[Note]:
    origin, name = media.origin, media.attachment.name
    notes: list[Note] = []
    if origin.time is not None:
        notes.append(
            Note(
                "The model was shown one frame of '{name}', at {time}.",
                "one_frame",
                "routine",
                name=name,
                time=format_time(origin.time),
            )
        )
    if origin.crop:
        notes.append(
            Note(
                "The model was shown only the part {crop} of '{name}', which is {width}x{height}.",
                "cropped",
                "routine",
                crop=str(origin.crop),
                name=name,
                width=origin.width,
                height=origin.height,
            )
        )
    return notes


def _describe_shrinking(view: View) -> list[Note]:
    source = view.media.source
    if source.kind != "image" or view.pages or max(source.width - view.width, source.height - view.height) < GRID:
        return []
    return [
        Note(
            "'{name}' was shrunk from {size} to {shrunk}.[ For small details, ask about a part of it ({@crop}).]",
            "shrunk",
            name=view.media.attachment.name,
            size=f"{source.width}x{source.height}",
            shrunk=f"{view.width}x{view.height}",
        )
    ]
