"""Subtitles as plain cues, from a video's track or from a file, through FFmpeg. Runs in the decoder process."""

import html
import io
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import av
import chardet

from ... import limits
from ...conversation import Cue
from ...errors import printable
from ...output import has_seal
from ...utils.encodings import ENCODINGS, UNICODE
from ...utils.units import format_size
from ..source import Subtitles, UnreadableError
from . import tracks, video

ASS_FIELDS = 8  # before the text, in the form that FFmpeg decodes every text format to
STYLING = re.compile(r"\{[^{}]*\\p[1-9][^{}]*\}[^{]*|(?<!\\)\{[^{}]*\}|</?[a-zA-Z][^<>]*>")  # a drawing, or a tag
NUMBER = re.compile(r"[-+]?\d+(?:\.\d+)?")
READING = re.compile(
    r"\b(iso|shutter|ss|fnum|f/|ev|gps|home|latitude|longt?itude|altitude|barometer|framecnt|srtcnt|difftime)"
    r"\b ?[:=(]? ?0"
)
ROLL_GAP = 0.05  # seconds; a caption that rolls up follows on within this


def read_track(path: Path, track: int) -> Subtitles:
    return _unless_telemetry(_cues(tracks.timed_packets(path, "subtitles", track)), "")


def read_file(path: Path) -> Subtitles:
    if (size := path.stat().st_size) > limits.SUBTITLE_BYTES:
        raise UnreadableError(
            "it is {size}, and the limit is {limit}", size=format_size(size), limit=format_size(limits.SUBTITLE_BYTES)
        )
    saved = path.read_bytes()
    encoding = chardet.detect(saved, max_bytes=limits.SUBTITLE_BYTES, include_encodings=ENCODINGS)["encoding"]
    if not encoding:
        raise UnreadableError("it is not text in a known encoding; save it as UTF-8")
    if has_seal(text := saved.decode(encoding, "replace")):
        raise UnreadableError("it holds a scan's descriptions, which are not speech")
    data = io.BytesIO("\n".join([*map(printable, text.strip().splitlines()), "", ""]).encode())
    try:
        container = av.open(data, "r", container_options={"format_whitelist": "srt,webvtt,ass"})
    except (av.FFmpegError, EOFError):
        raise UnreadableError("it is not subtitles in the SRT, WebVTT or ASS format") from None
    with container:
        cues = _cues((float(packet.pts * packet.time_base), packet) for packet in video.packets(container))
    return _unless_telemetry(cues, "" if encoding.lower() in UNICODE else encoding)


def _unless_telemetry(cues: list[Cue], encoding: str) -> Subtitles:
    """Readings name a camera's settings or a position, or repeat one form in which only the numbers change."""
    forms = [form for form, numbers in (NUMBER.subn("0", cue.text) for cue in cues) if numbers >= 3]
    is_one_form = len(forms) >= 10 and len(set(forms)) <= len(forms) / 5
    is_named = sum(len(set(READING.findall(form.lower()))) > 1 for form in forms) > len(forms) / 2
    if len(forms) > len(cues) / 2 and (is_one_form or is_named):
        return Subtitles([], is_telemetry=True)
    return Subtitles(cues, encoding)


def _cues(packets: Iterable[tuple[float, Any]]) -> list[Cue]:
    """A line that is still on show from the caption before, as in captions that roll up, is given once."""
    captions = [
        (time, time + max(0.0, float((packet.duration or 0) * packet.time_base)), lines)
        for time, packet in packets
        if (lines := list(_lines(packet)))
    ]
    cues: list[Cue] = []
    shown: list[str] = []
    shown_until = 0.0
    for start, end, lines in sorted(captions, key=lambda caption: caption[0]):
        kept = range(len(lines) + 1) if start <= shown_until + ROLL_GAP else [0]
        repeated = max(count for count in kept if count == 0 or shown[-count:] == lines[:count])
        if end >= 0 and lines[repeated:]:
            cues.append(Cue(round(max(start, 0.0), 3), round(end, 3), " ".join(lines[repeated:])))
        elif cues and lines == shown:
            cues[-1] = Cue(cues[-1].start, max(cues[-1].end, round(end, 3)), cues[-1].text)
        shown, shown_until = lines, end
    return cues


def _lines(packet: Any) -> Iterator[str]:
    for subtitle in video.decode_packet(packet.stream, packet):
        text = STYLING.sub("", subtitle.ass.decode(errors="replace").split(",", ASS_FIELDS)[-1])
        for line in re.split(r"\\[Nn]", text.replace("\\h", " ").replace("\\{", "{").replace("\\}", "}")):
            if words := printable(html.unescape(line)).split():
                yield " ".join(words)
