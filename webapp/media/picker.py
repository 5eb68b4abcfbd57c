"""What the page's picker lists under --media-dir, and the files that a choice there stands for."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from models.errors import UserError
from models.media.kinds import MEDIA, kind_of
from models.selection import Selection
from models.tasks.footage import Videos, as_listed, videos_in
from models.tasks.inputs import is_hidden, natural_order
from models.tasks.listing import Listing
from models.utils.cache import UserCache
from models.utils.units import format_size
from webapp.media.drafts import DraftFile
from webapp.store.conversation import File, new_id
from webapp.store.media_dirs import MediaDirs, path_of

MOST_SCANNED = 400_000  # files in one scan: a month of one-minute files from eight cameras


def readable(name: str | Path) -> str:
    """A name on disk may hold bytes that are not UTF-8."""
    return os.fsencode(name).decode(errors="replace")


def name_of(url: str) -> str:
    return readable((path_of(url) or Path()).name)


def listing(media: MediaDirs, url: str) -> dict[str, Any]:
    """A folder's folders and media, and the way down to it. With no `url`, the media folders themselves."""
    if not url and len(media.roots) != 1:
        return {"trail": [], "items": [_item(root, "folder") for root in media.roots]}
    folder = media.find(url, name_of(url)) if url else media.roots[0]
    try:
        with os.scandir(folder) as entries:
            items = [item for entry in entries if (item := _listed(media, entry))]
    except OSError as error:
        raise UserError("'{name}' cannot be used: {cause}.", name=readable(folder.name), cause=error.strerror) from None
    items.sort(key=lambda item: (item["kind"] != "folder", natural_order(item["name"])))
    trail = [_item(one, "folder") for one in (*reversed(folder.parents), folder) if media.allows(one)]
    return {"trail": trail, "items": items}


def _listed(media: MediaDirs, entry: os.DirEntry[str]) -> dict[str, str] | None:
    path = Path(entry.path)
    try:
        if is_hidden(entry.name) or ((entry.is_symlink() or entry.is_dir()) and not media.allows(path)):
            return None
        if entry.is_dir():
            return _item(path, "folder")
        if entry.is_file() and (kind := kind_of(path)) in MEDIA:
            return _item(path, "video" if kind == "video" else "image") | {"size": format_size(entry.stat().st_size)}
    except OSError:  # it went while the folder was being read, or is a loop of links
        pass
    return None


def _item(path: Path, kind: str) -> dict[str, str]:
    return {"name": readable(path.name or path), "url": path.as_uri(), "kind": kind}


def videos(media: MediaDirs, chosen: Iterable[DraftFile], passed_over: list[Path]) -> list[list[File]]:
    """The videos that each file or folder stands for. They are named from the folder that holds them all."""
    found: dict[tuple[Path, Selection], int] = {}
    count = 0
    for count, file in enumerate(chosen, start=1):
        real, named = media.find(file.url, name_of(file.url)), path_of(file.url) or Path()
        if real.is_dir():
            listing = Listing(str(real), media.allows)
            inside = [path for path, status in listing.read().items() if status or os.access(path, os.F_OK)]
            check_count(len(inside))
            paths = [*map(Path, sorted(inside, key=as_listed))]
            passed_over += filter(media.allows, listing.passed_over)
        elif kind_of(real) == "video":
            paths = [real if ".." in named.parts else named]
        else:
            raise not_a_video(name_of(file.url))
        selection = file.as_attachment(real).selection
        for path in paths:  # one that is chosen twice is watched once
            found.setdefault((path, selection), count - 1)
        check_count(len(found))
    common = os.path.commonpath([*{os.path.dirname(path) for path, _ in found}]) if found else ""
    groups: list[list[File]] = [[] for _ in range(count)]
    for (path, selection), number in found.items():
        name = readable(str(path).removeprefix(common).lstrip(os.sep))
        groups[number].append(File(id=new_id(), name=name, kind="video", url=path.as_uri(), selection=selection))
    return groups


def footage(media: MediaDirs, chosen: Sequence[DraftFile], cache: UserCache) -> Videos:
    """The videos of a search, which are stored nowhere, and so need none of what `videos` makes for each."""
    paths = list(dict.fromkeys(media.find(file.url, name_of(file.url)) for file in chosen))
    if still := next((path for path in paths if not path.is_dir() and kind_of(path) != "video"), None):
        raise not_a_video(readable(still.name))
    common = Path(os.path.commonpath([path if path.is_dir() else path.parent for path in paths]))
    return videos_in(paths, cache, media.allows, common)


def check_count(files: int) -> None:
    if files > MOST_SCANNED:
        raise UserError("One scan takes at most {most:,} files. Choose fewer.", most=MOST_SCANNED)


def not_a_video(name: str) -> UserError:
    return UserError("'{name}' is not a video, so it cannot be scanned.", name=name)
