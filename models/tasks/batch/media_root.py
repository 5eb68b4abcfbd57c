"""Finds a list's files in the folder of --media-root, where a name may lack its ending or its first folders."""

import functools
import os
from collections import defaultdict
from pathlib import Path

from ...errors import UserError
from ...media.kinds import MEDIA, kind_of
from ..inputs import files_in


class MediaRoot:
    def __init__(self, folder: Path) -> None:
        self.folder = Path(os.path.realpath(os.path.expanduser(folder)))
        if not self.folder.is_dir():
            raise UserError("{@media_root} is '{name}', which is not a folder.", name=folder)

    @functools.cached_property
    def _by_name(self) -> dict[str, list[Path]]:
        found = defaultdict(list)
        for path in files_in(self.folder, MEDIA):
            for name in {path.name, path.stem}:
                found[name].append(path)
        return found

    def find(self, path: Path, wants_picture: bool) -> Path:
        """Gives the file that a path in the folder stands for, or else the path itself, for its reader to refuse.

        Of a video and its thumbnail, the video is meant unless a picture is wanted.
        """
        if os.path.isfile(path) or not path.is_relative_to(self.folder):
            return path
        folders = path.parent.relative_to(self.folder).parts
        named = self._by_name.get(path.name, ())
        found = [one for one in named if one.parent == path.parent]
        found = found or [one for one in named if one.parent.parts[len(one.parent.parts) - len(folders) :] == folders]
        found = [one for one in found if (kind_of(one) == "image") == wants_picture] or found
        if len({one.parent for one in found}) > 1:
            first, second = (one.relative_to(self.folder) for one in (found[0], found[-1]))
            raise UserError("'{name}' may be '{first}' or '{second}'.", name=path.name, first=first, second=second)
        return found[0] if found else path
