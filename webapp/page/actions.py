"""What a tab can do to a conversation. Each request carries all that it needs, so a restart loses nothing."""

from dataclasses import asdict, dataclass
from typing import Any

from models.selection import Selection
from models.settings import Generation
from models.tasks.scan.formats import ENDINGS
from webapp.chat import questions
from webapp.chat.chats import Attempt, Chats
from webapp.media import picker
from webapp.media.attachments import Attacher
from webapp.media.drafts import Draft, DraftFile, RangeFields
from webapp.page import export, saved_settings
from webapp.page.action import Action
from webapp.page.examples import EXAMPLES
from webapp.page.html import Templates
from webapp.page.report import Report
from webapp.page.scan_actions import ScanActions


@dataclass(frozen=True)
class Actions:
    chats: Chats
    view: Templates

    def act(self, owner: str, action: Action) -> dict[str, Any]:
        chats, where, target = self.chats, (owner, action.conversation), action.target
        uploads = chats.state.uploads
        match action.kind:
            case "send" | "example" | "retry" | "scan" | "has_begun":
                return self._begin_once(owner, action)
            case "edit" | "undo" | "drop" | "segment" | "pick" | "part":
                return _for_the_box(self._draft(owner, action))
            case "show":
                chats.show(*where, target)
            case "pair":
                chats.toggle_pair(*where, target)
            case "choose":
                chats.choose(*where, action.choice)
            case "clock":
                chats.set_clock(*where, target, action.clock)
            case "rename":
                chats.rename(*where, action.text)
            case "stop":
                chats.stop(*where)
            case "delete":
                chats.delete(*where)
                in_the_box = {file.path for file in action.files}
                uploads.discard(owner, uploads.offered_from(*where) - in_the_box)
            case "discard":
                uploads.discard(owner, [file.path for file in action.files])
            case "leave":
                chats.leave(*where, action.tab)
            case "stop_scan":
                chats.scans.stop(*where, target)
            case "resume_scan":
                chats.scans.resume(*where, target)
            case "prefer" if target in Generation.model_fields:
                saved_settings.prefer(chats.state, owner, target, (action.generation or {}).get(target))
            case "export":
                return self._export(*where, target)
            case "download" if action.text in ENDINGS:
                return ScanActions(chats, self.view).download(*where, target, action.text)
            case "browse":
                return picker.listing(chats.state.media, target)
        return {}

    def _begin_once(self, owner: str, action: Action) -> dict[str, str]:
        """Starts an answer or a scan, unless an earlier try has. `has_begun` only asks, and gets nothing if not."""
        attempt = Attempt(owner, action.conversation, action.key, action.choice)
        with attempt.lock:
            if not (action.key and self.chats.has_begun(attempt)):
                if action.kind == "has_begun":
                    return {}
                self._begin(attempt, action)
        return {"conversation": attempt.conversation, "answer": attempt.entry}

    def _begin(self, attempt: Attempt, action: Action) -> None:
        chats, state = self.chats, self.chats.state
        generation = saved_settings.generation_of(state, attempt.owner, action.generation)
        match action.kind:
            case "send":
                draft = Draft(text=action.text, files=action.files, range=action.range)
                chats.send(attempt, draft, generation, action.target, action.box_key)
            case "example":
                text, file = EXAMPLES[int(action.target)]
                paths = [file] if file else []
                files = [DraftFile(path=state.uploads.offer(attempt.owner, p, p.name), name=p.name) for p in paths]
                chats.send(attempt, Draft(text=self.view.t(text), files=files), generation)
            case "retry":
                chats.retry(attempt, action.target, generation, action.retry_with)
            case "scan":
                ScanActions(chats, self.view).begin(attempt, action, generation)

    def _draft(self, owner: str, action: Action) -> Draft:
        """What an action puts into the message box."""
        chats, where, attacher = self.chats, (owner, action.conversation), Attacher(self.chats.state, owner)
        match action.kind:
            case "edit":
                return chats.draft_of(*where, action.target)
            case "segment":
                return chats.segment(*where, action.target, action.range.times)
            case "pick":
                attacher.check_count(action.files)
                return Draft(files=[file for file in action.files if file.url])
            case "part":
                return Draft(files=[_with_range(attacher, file, action.range) for file in action.files[:1]])
        return chats.undo(*where, action.target, answer_only=action.kind == "drop")

    def _export(self, owner: str, conversation: str, kind: str) -> dict[str, str]:
        found, scans = self.chats.load(owner, conversation), self.chats.scans
        timelines = {one.id: scans.snapshot(owner, conversation, one.id).in_order() for one in found.path() if one.scan}
        name = found.title or "chat"
        if kind == "html":
            return {"name": f"{name}.html", "text": Report(self.chats.state, found, self.view).as_html(timelines)}
        if kind == "json":
            return {"name": f"{name}.json", "text": export.as_json(found, timelines)}
        return {"name": f"{name}.md", "text": export.as_markdown(found, timelines, self.view.labels)}


def _with_range(attacher: Attacher, drafted: DraftFile, typed: RangeFields) -> DraftFile:
    """A file with the range that was marked in the viewer, which may be in times of day."""
    [file] = attacher.describe([drafted], [attacher.open(0, drafted)])
    if typed.times and file.kind == "video":
        selections, _ = questions.choose_in([file], Selection(), typed.times)
        file.selection = selections[0]
    return drafted.model_copy(update={"selection": file.selection})


def _for_the_box(draft: Draft) -> dict[str, Any]:
    files = [
        {"path": file.url or str(file.path), "orig_name": file.name, "selection": asdict(file.selection)}
        for file in draft.files
    ]
    return {"text": draft.text, "files": files, "range": dict(draft.range)}
