"""A conversation as HTML. Every value that a user or a model supplied is escaped where it is put in."""

import itertools
import math
from collections import defaultdict
from dataclasses import dataclass
from html import escape

from models.conversation import Progress, Reply, Shown
from models.serving.manager import Manager
from models.tasks.scan.formats import FORMATS
from models.utils.units import format_time
from webapp.http.language import Translator
from webapp.page import boxes, clocks, markdown, run, transcript, viewer
from webapp.store.conversation import Conversation, Entry, File, StoredScan, Strip


@dataclass(frozen=True)
class ConversationView:
    t: Translator
    root_path: str

    def welcome(self) -> str:
        hint = self.t("Attach videos, pictures or PDFs, or just ask. You can also drop or paste them here.")
        heading = self.t("What shall we look at?")
        return f'<div class="welcome" data-conversation=""><h2>{heading}</h2><p>{hint}</p></div>'

    def private(self) -> str:
        hint = self.t(
            "Only the person who began it can open it. Ask them to export it as a report, or begin your own below."
        )
        heading = self.t("This conversation is private")
        return f'<div class="welcome private" data-conversation=""><h2>{heading}</h2><p>{hint}</p></div>'

    def entries(self, conversation: Conversation, path: list[Entry], busy: bool) -> list[str]:
        """One piece for each message on show, so that the browser replaces only those that have changed."""
        folder = escape(f"{self.root_path}/files/{conversation.id}")
        attached = [file for entry in path for file in entry.files]
        versions = defaultdict(list)
        for entry in conversation.entries:
            versions[entry.parent, entry.role].append(entry.id)
        scan_requests = {entry.parent for entry in path if entry.scan}
        return [
            self._entry(
                entry,
                folder,
                attached,
                versions[entry.parent, entry.role],
                is_last=entry is path[-1] and not busy,
                is_editable=entry.role == "user" and entry.id not in scan_requests,
            )
            for entry in path
        ]

    def status(self, manager: Manager) -> str:
        t, state = self.t, manager.state
        states = {
            "ready": t("Ready"),
            "switching": t("Waiting for running answers to finish"),
            "restarting": t("Restarting"),
            "unresponsive": t("Not responding"),
            "unloaded": t("Unloaded until the next message"),
            "failed": t("No model is loaded"),
        }
        said, name = states.get(state) or t(manager.progress.text), escape(manager.model.rstrip("/").rpartition("/")[2])
        status = f'<p role="status"><i class="dot {state}"></i>{said}&ensp;<span>{name}</span></p>'
        return status + (self.error(manager.error) if manager.error else "")

    def progress(self, progress: Progress) -> str:
        amount = f'value="{progress.done}" max="{progress.total}"' if progress.total else ""
        return self.step(progress.text, amount)

    def step(self, text: str, amount: str = "") -> str:
        label = escape(self.t(text))
        return f'<p class="step" role="status"><progress {amount} aria-label="{label}"></progress> {label}</p>'

    def reasoning(self, text: str) -> str:
        return (
            f'<details class="reasoning"><summary>{self.t("Thinking")}</summary>'
            f'<div dir="auto">{escape(text)}</div></details>'
        )

    def error(self, message: str) -> str:
        return f'<p class="problem" role="alert">{escape(self.t(message))}</p>'

    def notes(self, notes: list[str]) -> str:
        items = "".join(f"<li>{escape(self.t(note))}</li>" for note in notes)
        return f'<ul class="notes">{items}</ul>' if notes else ""

    def titles(self, titles: list[tuple[str, str]], current: str) -> str:
        rows = "".join(
            f'<li><button data-event="select" data-value="{id_}" aria-current="{str(id_ == current).lower()}">'
            f"{escape(title)}</button></li>"
            for id_, title in titles
        )
        return f'<nav aria-label="{self.t("Saved conversations")}"><ul>{rows}</ul></nav>'

    def _entry(
        self, entry: Entry, folder: str, attached: list[File], versions: list[str], is_last: bool, is_editable: bool
    ) -> str:
        t, by_id = self.t, {file.id: file for file in attached}
        actions = [self._stepper(versions, versions.index(entry.id))] if len(versions) > 1 else []
        if entry.text or not entry.scan:
            actions.append(f'<button data-copy="{escape(entry.text)}" data-done="{t("Copied")}">{t("Copy")}</button>')
        offered = {
            "edit": (t("Edit"), is_editable),
            "retry": (t("Retry"), is_last and not entry.scan),
            "undo": (t("Undo"), is_last),
        }
        actions += [
            f'<button data-event="{event}" data-value="{entry.id}">{label}</button>'
            for event, (label, applies) in offered.items()
            if applies
        ]
        if entry.role == "user":
            files = "".join(self._file(file, folder) for file in entry.files)
            body = f'<div class="files">{files}</div>' * bool(files)
            body += "".join(f'<p class="focus">{with_range(file, t)}</p>' for file in entry.focus)
            body += f'<div class="said" dir="auto">{escape(entry.text)}</div>' * bool(entry.text)
        elif entry.scan:
            body = self._scan(entry, entry.scan, folder)
        else:
            body = self.reasoning(entry.reasoning) if entry.reasoning else ""
            body += f'<div class="answer" dir="auto">{markdown.render(entry.text)}</div>'
            body += boxes.draw(entry.reply, attached, folder, t) if entry.reply else ""
            body += "".join(self._strip(strip, folder, by_id.get(strip.file)) for strip in entry.strips)
            body += transcript.as_html(entry, attached, t)
            body += self._pages(entry.reply.media if entry.reply else [], folder, attached)
            body += self.notes([*entry.notes]) + (self.error(entry.error) if entry.error else "")
        if entry.reply:
            body += run.as_html(entry.reply.run, t)
            actions.append(f'<span class="figures">{self._figures(entry.reply)}</span>')
        who = t("You") if entry.role == "user" else t("Answer")
        body += f'<div class="actions">{"".join(actions)}</div>'
        return f'<article class="entry {entry.role}" aria-label="{who}">{body}</article>'

    def _scan(self, entry: Entry, scan: StoredScan, folder: str) -> str:
        """static/timeline.js fills the empty part, and keeps it up to date."""
        t = self.t

        def button(action: str, label: str, ending: str = "") -> str:
            return f'<button data-scan-action="{action}" data-ending="{ending}">{label}</button>'

        states = {"running": t("Scanning"), "stopped": t("Stopped"), "failed": t("Failed"), "finished": t("Finished")}
        controls = {"running": button("stop_scan", t("Stop the scan")), "finished": ""}
        downloads = "".join(button("download", ending[1:].upper(), ending) for ending in FORMATS)
        return (
            f'<section class="scan" data-scan="{entry.id}" data-state="{scan.state}" data-folder="{folder}"'
            f'{" data-find" * bool(scan.options.find)} aria-label="{t("Scan")}"><header><h4>{states[scan.state]}</h4>'
            f"{controls.get(scan.state, button('resume_scan', t('Resume')))}</header>"
            f'{self.error(entry.error) if entry.error else ""}<div class="found"></div>'
            f'<div class="actions downloads"><span>{t("Download")}</span>{downloads}</div></section>'
        )

    def _stepper(self, versions: list[str], shown: int) -> str:
        def step(to: int, sign: str, label: str) -> str:
            state = f'data-value="{versions[to]}"' if 0 <= to < len(versions) else "disabled"
            return f'<button data-event="show" {state} aria-label="{label}">{sign}</button>'

        back, on = step(shown - 1, "‹", self.t("Previous version")), step(shown + 1, "›", self.t("Next version"))
        return f'<span class="versions">{back} {shown + 1}/{len(versions)} {on}</span>'

    def _figures(self, reply: Reply) -> str:
        t = self.t
        ending = {"cancelled": [t("Stopped")], "length": [t("Reached its limit")]}.get(reply.finish_reason, [])
        figures = [
            t("first token {seconds:.2f} s", seconds=reply.first_token_seconds),
            t("{rate:.1f} tokens/s", rate=reply.tokens_per_second),
            t("{cached:,} of {total:,} tokens reused", cached=reply.cached_tokens, total=reply.prompt_tokens),
        ]
        return " · ".join(ending + figures * bool(reply.completion_tokens))

    def _file(self, file: File, folder: str) -> str:
        name, source = escape(file.name), f"{folder}/{file.id}"
        chosen, tools = viewer.chosen(file, self.t), viewer.tools(file, source, self.t)
        if file.pages:
            name = with_range(file, self.t) + (" · " + self.t("{count} pages", count=file.pages)) * (file.pages > 1)
        if file.kind == "image":
            picture = viewer.link(source, f'<img src="{source}.jpg" alt="{name}">', self.t("Look closer"))
            return f"<figure>{picture}<figcaption>{name}{chosen}</figcaption>{tools}</figure>"
        name = with_range(file, self.t) + chosen + (f" · {escape(file.subtitles)}" if file.subtitles else "")
        return (
            f'<figure class="{"omitted" * bool(file.omitted)}">'
            f'<video id="video-{file.id}" src="{source}" poster="{source}.jpg" controls playsinline '
            f'preload="metadata" aria-label="{name}"></video><figcaption>{name} '
            f'<button data-tool="scanAttached" data-file="{file.id}" data-name="{escape(file.name)}">'
            f"{self.t('Scan this video')}</button></figcaption>{clocks.under_video(file, self.t)}{tools}"
            f'<p class="unplayable">{self.t("This browser cannot play the file. The model can still see it.")}</p>'
            "</figure>"
        )

    def _strip(self, strip: Strip, folder: str, file: File | None) -> str:
        count, frames = len(strip.times), ""
        for number, time in enumerate(strip.times):
            clock = f"{format_time(time)}.{int(time * 10) % 10}"
            style = f"background-image:url({folder}/{strip.picture});background-size:{100 * count}% 100%;"
            style += f"background-position:{100 * number / max(count - 1, 1):.3f}% 0"
            frames += (
                f'<button data-play="video-{strip.file}" data-time="{time}" '
                f'aria-label="{self.t("Play from {time}", time=clock)}">'
                f'<span class="frame" style="{style}"></span>{clock}{clocks.beside(file, time)}</button>'
            )
            frames += viewer.link(f"{folder}/{strip.file}", "⤢", self.t("Look closer at {time}", time=clock), time)
        caption = f"{self.t('What the model saw')} · {escape(file.name if file else '')}"
        if count < strip.total:
            caption += " · " + self.t("{count} of its {total} frames", count=count, total=strip.total)
        return self._saw(caption, frames)

    def _pages(self, media: list[Shown], folder: str, files: list[File]) -> str:
        """The pages that the model saw of each document. `files` are the conversation's, in order."""
        html = ""
        for index, pages in itertools.groupby((shown for shown in media if shown.page), lambda shown: shown.index):
            file, name = files[index].id, files[index].name
            links = ""
            for shown in pages:
                source, label = f"{folder}/{file}.page{shown.page}.jpg", self.t("Page {number}", number=shown.page)
                links += (
                    f'<a href="{source}" target="_blank" data-viewer="{folder}/{file}" data-page="{shown.page}">'
                    f'<img src="{source}" alt="" loading="lazy" '
                    f'width="{shown.width}" height="{shown.height}">{label}</a>'
                )
            html += self._saw(f"{self.t('What the model saw')} · {escape(name)}", links)
        return html

    def _saw(self, caption: str, pictures: str) -> str:
        return (
            f'<section class="saw" aria-label="{caption}"><h4>{caption}</h4>'
            f'<div class="strip">{pictures}</div></section>'
        )


def with_range(file: File, t: Translator) -> str:
    """A file's name as HTML, with the part of it that was used."""
    if file.page_range:
        return f"{escape(file.name)} ({escape(file.page_range)})"
    if file.omitted:
        return f"{escape(file.name)} ({t('outside the time range')})"
    if not (file.start or file.end):
        return escape(file.name)
    times = f"{format_time(file.start or 0)} – {format_time(file.end) if file.end else ''}"
    if file.clock:
        start, end = file.start or 0, min(file.end or math.inf, file.duration or 0)
        times = f"{format_time(start)} – {format_time(end)} · {clocks.at(file, start)} – {clocks.at(file, end)}"
    return f"{escape(file.name)} ({times})"
