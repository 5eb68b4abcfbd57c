"""Subtitle files that are uploaded with a video. Each is kept beside its video, where the manager looks for one."""

from pathlib import Path

from models.errors import UserError
from models.speech.files import is_subtitles, named_for
from webapp.media.drafts import DraftFile
from webapp.store.conversation import File


def split(files: list[DraftFile]) -> tuple[list[DraftFile], list[DraftFile]]:
    """The pictures and videos, and the subtitles."""
    subtitles = [file for file in files if not file.url and is_subtitles(file.name)]
    return [file for file in files if file not in subtitles], subtitles


def pair(files: list[File], subtitles: dict[str, Path]) -> dict[str, Path]:
    """The subtitles by their name in the conversation's folder. They go by name, unless there is only one video."""
    videos, left, paired = [file for file in files if file.kind == "video" and not file.url], dict(subtitles), {}
    for video in sorted(videos, key=lambda video: -len(video.name)):
        if names := named_for(video.name, left) or [*left] * (len(videos) == 1):
            video.subtitles = names[0]
            paired[video.sidecar] = left.pop(names[0])
    if left:
        raise UserError(
            "'{name}' goes with no video. Upload each video with one subtitle file, named as the video is.",
            name=next(iter(left)),
        )
    return paired
