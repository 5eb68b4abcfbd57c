"""Starts a scan from what its dialog holds, and gives a scan as a file."""

import re
import threading
from dataclasses import dataclass
from pathlib import Path

from models.conversation import Attachment
from models.errors import UserError
from models.media.footage.time_range import elapsed
from models.selection import Selection
from models.settings import Generation
from models.tasks import footage
from models.tasks.opening import Opener
from models.tasks.scan.timeline import ScanOptions
from webapp.chat.chats import Attempt, Chats
from webapp.media import drafts, picker, recordings
from webapp.media.attachments import Attacher
from webapp.media.drafts import Draft, DraftFile
from webapp.page import export, scan_view
from webapp.page.action import Action
from webapp.page.html import Templates
from webapp.scans.scans import scan_in


@dataclass(frozen=True)
class ScanActions:
    chats: Chats
    view: Templates

    def begin(self, attempt: Attempt, action: Action, generation: Generation) -> None:
        """Scans the action's files, or the attached video that it targets. Its text is the prompt."""
        times, files = action.range.times, recordings.in_order_of_clocks(action.files)
        if isinstance(times.end, float) and times.end <= (elapsed(times.start) or 0):
            raise UserError("The time range must end after it starts.")
        asked = {"find": action.find, "clock": action.clock, "prompt": action.text, "crop": action.crop}
        cameras = [name for name in re.split("[,，]", action.camera) if name.strip()]
        options = ScanOptions.parse(asked | times._asdict() | {"camera": cameras})
        if options.find and options.prompt:
            raise UserError("Give either a thing to find or something to ask, not both.")
        options.check()
        chosen = [file for file in files if not file.selection.omitted]
        names = [self.view.labels.named(file) for file in chosen]
        if action.target and (video := self.chats.load(attempt.owner, attempt.conversation).files().get(action.target)):
            names.append(video.name)
            attached = drafts.from_file(self.chats.state.folder_of(attempt.owner, attempt.conversation), video)
            chosen.append(attached.model_copy(update={"selection": Selection(clock=video.selection.clock)}))
        self._check_footage(attempt.owner, chosen, options)
        draft = Draft(text=scan_view.request_text(self.view.t, names, options), files=files)
        self.chats.scan(attempt, draft, action.target, options, generation)

    def _check_footage(self, owner: str, chosen: list[DraftFile], options: ScanOptions) -> None:
        """What a scan would fail on as it opens its files is refused while its dialog is still there."""
        state = self.chats.state
        chosen, _ = drafts.split_subtitles(chosen)
        files: list[Attachment | UserError] = []
        picked = iter(picker.videos(state.media, [file for file in chosen if file.url], []))
        for file in chosen:
            if file.url:
                files += [state.attachment_or_error(owner, "", video) for video in next(picked)]
            else:
                files.append(file.as_attachment(Attacher(state, owner).content(file)))
        if files:
            opener = Opener(state.loader, state.manager.cache.of(owner), threading.Event())
            footage.check(footage.Videos(files), opener.outline, options)

    def download(self, owner: str, conversation: str, entry: str, ending: str) -> dict[str, str]:
        """The scan of one video is named after that video. A table or subtitles have no other place for a mark."""
        found = self.chats.load(owner, conversation)
        scan, timeline = scan_in(found.entry(entry)), self.chats.scans.snapshot(owner, conversation, entry).in_order()
        thumbnails = self.chats.scans.store(owner, conversation, entry).picture
        name = Path(scan.files[0].name).stem if len(scan.files) == 1 else found.title
        if scan.state != "finished":
            name = self.view.t("{name} (unfinished)", name=name)
        return {"name": name + ending, "text": export.scan_as(ending, scan, timeline, self.view.t, thumbnails)}
