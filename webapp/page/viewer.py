"""The viewer in the page: its dialog, which static/viewer.js works, and the links that open it."""

from html import escape
from typing import Any
from urllib.parse import urlencode

from models.utils.units import format_time
from webapp.http.language import Translator
from webapp.media.drafts import DraftFile
from webapp.store.conversation import File

THUMBNAIL_EDGE = 192


def frame_address(source: str, **values: object) -> str:
    """`source` is an attachment's address, or `/page/draft`."""
    return f"{source}/frame?{urlencode({name: value for name, value in values.items() if value}, errors='replace')}"


def link(source: str, content: str, label: str, time: float | None = None) -> str:
    """Opens an attachment in the viewer. In a new tab it gives the picture."""
    at = "" if time is None else f' data-time="{time}"'
    address = source + escape(frame_address("", time=time, edge=4096))
    return f'<a href="{address}" data-viewer="{source}"{at} title="{label}" aria-label="{label}">{content}</a>'


def chosen(file: File, t: Translator) -> str:
    """What a question took of a file, to follow its name."""
    said = (
        [] if file.time is None else [t("frame at {time}", time=f"{format_time(file.time)}.{int(file.time * 10) % 10}")]
    )
    said += [t("part {crop}", crop=str(file.crop))] if file.crop else []
    return "".join(f" · {words}" for words in said)


def player_tools(t: Translator) -> str:
    return (
        f'<button data-tool="askAboutFrame">{t("Ask about this frame")}</button>'
        f'<button data-tool="lookCloser">{t("Crop or save")}</button>'
    )


def tools(file: File, source: str, t: Translator) -> str:
    """The line under an attachment."""
    download = f'<a href="{source}" download>{t("Download")}</a>'
    return f'<p class="closer">{player_tools(t) * (file.kind == "video")}{download}</p>'


def in_the_box(file: DraftFile, root_path: str) -> dict[str, Any]:
    """What the message box holds of a chosen part, besides the file. Its thumbnail shows that part."""
    if not file.crop and not file.page and file.time is None:
        return {}
    part = {"crop": file.crop, "page": file.page, "time": file.time}
    return part | {"url": thumbnail(file, root_path), "mime_type": "image/jpeg"}


def thumbnail(file: DraftFile, root_path: str, edge: int = THUMBNAIL_EDGE) -> str:
    """The address of a small picture of what a file in the box stands for."""
    part = {"crop": file.crop, "page": file.page, "time": file.span.start if file.time is None else file.time}
    return root_path + frame_address("/page/draft", path=file.path, url=file.url, name=file.name, edge=edge, **part)


def words(t: Translator) -> dict[str, str]:
    return {"playerTools": player_tools(t), "saving": t("Making the file")}


def dialog(t: Translator) -> str:
    def button(action: str, label: str, of_part: str = "", style: str = "") -> str:
        """With `of_part`, it has that label while a box is drawn."""
        labels = f'<span class="whole">{label}</span><span class="part">{of_part}</span>' if of_part else label
        return f'<button data-do="{action}" class="{style}">{labels}</button>'

    def sign(action: str, symbol: str, label: str) -> str:
        return f'<button data-do="{action}" aria-label="{label}" title="{label}">{symbol}</button>'

    def field(name: str, label: str, example: str) -> str:
        return f'<input name="{name}" aria-label="{label}" placeholder="{example}" autocomplete="off">'

    this_part = t("Ask about this part")
    return f"""<dialog id="viewer" aria-label="{t("Look closer")}">
<header><h2></h2><button data-tool="close" aria-label="{t("Close")}">×</button></header>
<div class="stage"><div class="picture"><i class="chosen-part"></i></div></div>
<div class="transport">{sign("play", "", t("Play or pause"))}{sign("back", "‹", t("Previous"))}
<input type="range" name="position" step="any" aria-label="{t("Position")}">{sign("forward", "›", t("Next"))}
<output></output></div>
<div class="buttons"><span class="fields"><span class="hint">{t("Drag a box to choose a part")}</span>
{field("crop", t("The part, as X,Y,W,H"), "X,Y,W,H")}{sign("clear", "×", t("Choose the whole picture"))}</span>
{button("saveFrame", t("Save this frame"), t("Save this part"), "of-video")}
{button("askFrame", t("Ask about this frame"), this_part, "of-video main")}
{button("saveFrame", t("Save as JPEG"), t("Save this part"), "of-picture")}
{button("askFrame", t("Ask about this picture"), this_part, "of-picture not-of-page main")}
{button("askFrame", t("Ask about this page"), this_part, "of-page main")}</div>
<div class="buttons of-video"><span class="fields">
{button("markStart", t("From here"))}{field("start", t("Start of the range"), "0:00")}
{button("markEnd", t("To here"))}{field("end", t("End of the range"), t("the end"))}</span>
{button("scan", t("Scan this range"), t("Scan this part"))}{button("saveRange", t("Save this range"))}
{button("askRange", t("Ask about this range"))}</div>
<div class="outcome"></div></dialog>"""
