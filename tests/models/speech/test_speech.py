"""A video's words: from subtitles or from Whisper, into the prompt and the reply."""

import contextlib
import shutil
import subprocess
import threading
import wave

import numpy as np
import psutil
import pytest
from huggingface_hub import try_to_load_from_cache
from playwright.sync_api import expect

import shardchat
from models.conversation import Attachment, Cue, Message, Progress, Request
from models.errors import UserError
from models.media.decode import excerpt, sound, subtitles
from models.media.loader import MediaLoader
from models.media.source import Excerpt
from models.selection import Selection
from models.serving.manager import Manager
from models.settings import Generation, Settings
from models.speech import files as speech_files
from models.speech import pieces
from models.utils.cache import Cache
from models.utils.slots import CancelledError
from tests.support.clips import RATE, SRT, hiss, with_sound
from tests.support.harness import said, user
from tests.support.program import asking, part, until
from tests.support.scripted import Script
from tests.support.stand_in import StandIn

WHISPER = "openai/whisper-base"
NEVER = threading.Event()
CUES = [Cue(0.5, 1.5, "Hello there."), Cue(2.0, 2.9, "Mind the step.")]
WORDS = "[0:00-0:02] Hello there.\n[0:02-0:03] Mind the step.\n"
ROLLING = """WEBVTT
Kind: captions

STYLE
::cue { color: red }

NOTE made by a machine

first
00:00.500 --> 00:01.500 align:start position:0%
<v Ann>Hello<00:00:01.000><c> there.</c>

00:01.500 --> 00:02.000
Hello there.

00:02.000 --> 00:02.900
Hello there.
Mind&nbsp;the <i>step.</i>
"""
needs_whisper = pytest.mark.skipif(
    not isinstance(try_to_load_from_cache(WHISPER, "model.safetensors"), str),
    reason=f"needs {WHISPER} in the hub's cache",
)


@pytest.fixture
def subtitled(files, tmp_path):
    (tmp_path / "talk.en.SRT").write_text(SRT)
    return shutil.copy(files["clip"], tmp_path / "talk.mp4")


@contextlib.contextmanager
def managing(cache=None, **settings):
    with contextlib.closing(Manager(Settings(**settings), script := Script(), Cache(cache))) as manager:
        manager.script = script
        manager.apply(manager.settings).result()
        yield manager


@pytest.fixture(scope="module")
def manager():
    with managing(context=1024) as manager:
        yield manager


def ask(manager, *messages, **generation):
    return list(manager.submit(Request(messages, Generation(**generation))))[-1]


def transcribe(manager, video, cancelled=NEVER, report=print, speech="auto"):
    return manager.media.transcribe(video, speech, manager.media.cache.of(""), cancelled, report)


def listening():
    children = psutil.Process().children()
    return [one for one in children if one.status() != "zombie" and "models.speech.whisper" in one.cmdline()]


@pytest.mark.parametrize(
    "data",
    [
        SRT.encode("utf-8-sig"),
        SRT.replace("\n", "\r\n").encode("utf-16"),
        ("\n\n" + SRT.replace("\n", "\r").strip()).encode(),
        SRT.replace("Hello there", '{\\an8}<font color="red"><b>Hello</b></font>\nthere').encode(),
        ROLLING.encode(),
    ],
    ids=["bom", "utf-16", "cr", "styled", "rolling"],
)
def test_subtitles_as_users_save_them_give_the_same_words(tmp_path, data):
    (path := tmp_path / "a.srt").write_bytes(data)
    cues = subtitles.read_file(path).cues
    assert [(cue.start, cue.text) for cue in cues] == [(cue.start, cue.text) for cue in CUES]


@pytest.mark.parametrize(
    ("encoding", "lines"),
    [
        ("gbk", ["你好，请把门打开。", "小心台阶，我们马上就到了。"]),
        ("gbk", ["你好", "小心台阶"]),
        ("big5", ["你好，請把門打開。", "小心臺階，我們馬上就到了。"]),
        ("cp1252", ["Voilà, le café est très chaud.", "Attention à la marche, s'il vous plaît."]),
        ("cp1251", ["Привет, открой дверь.", "Осторожно, ступенька."]),
    ],
)
def test_subtitles_in_a_legacy_encoding_are_read_and_the_guess_is_kept(tmp_path, encoding, lines):
    (path := tmp_path / "a.srt").write_text(
        SRT.replace(CUES[0].text, lines[0]).replace(CUES[1].text, lines[1]), encoding
    )
    found = subtitles.read_file(path)
    assert [cue.text for cue in found.cues] == lines and found.guessed_encoding


def test_a_video_has_only_the_subtitles_that_are_named_for_it():
    names = ["a.mp4", "a.en.forced.srt", "a.zh-Hans.VTT", "a.srt", "a.02.srt", "ab.srt", "a.day.mp4", "a.day.srt"]
    assert speech_files.named_for("a.mp4", names) == ["a.srt", "a.zh-Hans.VTT", "a.en.forced.srt"]


def test_the_words_follow_their_video_and_stay_the_same_in_a_follow_up(manager, subtitled, files):
    first = user(files["photo"], subtitled, "What is said?")
    reply = ask(manager, first)
    ask(manager, first, said(reply), user("And then?"))
    earlier, later = (request.messages[0] for request in manager.script.with_words[-2:])
    assert (
        earlier.parts[1:] == later.parts[1:]
        and earlier.parts[2].endswith(WORDS)
        and earlier.parts[3] == "What is said?"
    )
    assert reply.to_json()["transcript"] == [{"index": 1, **vars(cue)} for cue in CUES]
    assert "The words of 'talk.mp4' come from 'talk.en.SRT'." in reply.notes

    reply = ask(manager, user(Attachment(subtitled, "talk.mp4", Selection(1.8, 4)), "And here?"))
    assert [one.text for one in reply.transcript] == ["Mind the step."] and "Hello" not in reply.text
    assert not ask(manager, first, speech="off").transcript


def test_words_past_the_context_are_cut_with_a_note(manager, subtitled):
    cues = (f"{n}\n00:00:01,{n:03} --> 00:00:02,000\nThis is sentence number {n}.\n" for n in range(900))
    subtitled.with_suffix(".srt").write_text("\n".join(cues))
    reply = ask(manager, user(subtitled, "What is said?"))
    assert 5 < len(reply.transcript) < 30 and "from 0:01 on were left out" in reply.notes[0]


def test_subtitles_that_cannot_be_read_are_named_and_the_next_are_used(manager, subtitled):
    subtitled.with_suffix(".srt").write_text("These are my notes.")
    reply = ask(manager, user(subtitled, "What is said?"))
    assert len(reply.transcript) == 2 and "'talk.srt' cannot be used: it is not subtitles" in reply.notes[0]


@pytest.mark.parametrize(("name", "codec"), [("a.mp4", "mov_text"), ("a.mkv", "ass"), ("b.mkv", "webvtt")])
def test_the_default_subtitle_track_is_used_on_the_frames_clock(manager, files, tmp_path, name, codec):
    (tmp_path / "other.srt").write_text(SRT.replace("Hello", "Bonjour"))
    (tmp_path / "main.srt").write_text(SRT)
    command = f"ffmpeg -v error -i {files['clip']} -i other.srt -i main.srt -map 0 -map 1 -map 2 -c:v copy -c:s {codec}"
    command += f" -disposition:s:0 0 -disposition:s:1 default -output_ts_offset 100 {name}"
    subprocess.run(command.split(), cwd=tmp_path, check=True)
    assert transcribe(manager, Attachment(tmp_path / name, name)).cues == CUES


@pytest.fixture
def tones(manager, monkeypatch):
    """Stands in for Whisper. It hears a tone as the word for its pitch, and hiss as nothing."""

    def hear(method, model, folder, job, **_):
        power = np.abs(np.fft.rfft(samples := np.frombuffer(job.samples, np.int16)))
        start = job.number * pieces.SECONDS
        word = Cue(start + 1, start + 2, f"{round(power.argmax() * RATE / len(samples), -2):.0f} Hz")
        return pieces.Piece(start, start + pieces.SECONDS, [word] if power.max() > 50 * power.mean() else [])

    monkeypatch.setattr(manager.media._transcriber.whisper, "call", hear)


def muxed(folder, sounds, flags="", subtitles=()):
    """Fifty seconds, with a track for each of FFmpeg's sources of sound and for each file of subtitles."""
    inputs = [*(f"-f lavfi -i {one}" for one in ["color=s=32x32:r=1", *sounds]), *(f"-i {one}" for one in subtitles)]
    maps = [f"-map {number}" for number in range(len(inputs))]
    command = f"ffmpeg -v error {' '.join(inputs + maps)} -t 50 -ar 8000 -c:a pcm_s16le -c:s srt {flags} a.mkv"
    subprocess.run(command.split(), cwd=folder, check=True)
    return Attachment(folder / "a.mkv", "a.mkv")


BRIEF = "sine=300:d=9,apad"


@pytest.mark.parametrize(
    ("sounds", "flags", "words", "numbers"),
    [
        (["anullsrc", "sine=500"], "", [500, 500], "2."),
        (["anoisesrc", "anullsrc", "sine=500"], "", [500, 500], "3."),
        ([BRIEF, "sine=500"], "", [300, 500], "1, 2."),
        ([BRIEF, "sine=500"], "-metadata:s:a:0 language=eng -metadata:s:a:1 language=fra", [300], "1."),
        (["sine=500", BRIEF], "-disposition:a:0 comment", [300], "2."),
    ],
    ids=["muted", "noise", "microphones", "dub", "commentary"],
)
def test_the_voice_is_heard_on_whichever_track_has_it(manager, tones, tmp_path, sounds, flags, words, numbers):
    found = transcribe(manager, video := muxed(tmp_path, sounds, flags))
    assert [cue.text for cue in found.cues] == [f"{pitch} Hz" for pitch in words]
    assert f"from track {numbers}" in found.notes[-1]
    assert "nobody listened" in transcribe(manager, video, speech="off").notes[-1]


def test_a_clip_has_the_sound_of_a_second_track(manager, tmp_path):
    video = muxed(tmp_path, ["anullsrc", "sine=500"])
    piece = Excerpt(video.path, manager.loader.open(0, video, NEVER).source, 1, 2)
    assert np.abs(excerpt.read_sound([piece])).max() > 2000


@pytest.mark.parametrize("flags", ["-disposition:s:0 forced+default", "-metadata:s:s:0 title=Forced", None])
def test_forced_subtitles_only_add_to_what_is_heard(manager, tones, tmp_path, flags):
    (tmp_path / (name := "b.srt" if flags else "a.en.forced.srt")).write_text(SRT)
    video = muxed(tmp_path, ["sine=500"], flags or "", [name] if flags else [])
    assert [cue.text for cue in transcribe(manager, video).cues] == [CUES[0].text, "500 Hz", CUES[1].text, "500 Hz"]
    unheard = transcribe(manager, video, speech="subtitles")
    assert unheard.cues == CUES and "only some" in unheard.notes[0] and "nobody listened" in unheard.notes[1]


def test_a_reply_says_when_nobody_listened_but_silence_is_not_sound(manager, tmp_path):
    loud = with_sound(tmp_path / "loud.mkv", np.concatenate([0 * hiss(2), hiss(130)]), "flac")
    muted = with_sound(tmp_path / "muted.mp4", 0 * hiss(2))
    for speech, why in [("auto", "longer than 2:00"), ("subtitles", "'subtitles'"), ("off", "'off'")]:
        note = ask(manager, user(loud, "Well?"), speech=speech).notes[0]
        assert note.startswith("'loud.mkv' has sound that nobody listened to.") and why in note
        quiet = ask(manager, user(muted, Attachment(loud, "loud.mkv", Selection(0, 1)), "Well?"), speech=speech)
        assert not [note for note in quiet.notes if "sound" in note]
    assert not listening()


def test_a_picture_needs_no_decoder_in_the_manager(files):
    with managing() as manager:
        manager.loader.close()
        manager.backend.loader = MediaLoader(manager.settings)  # as a worker has its own
        with contextlib.closing(manager.backend.loader):
            assert ask(manager, user(files["photo"], "What?")).text == "You said: What? (photo.png)"


@pytest.mark.parametrize(("name", "starts"), [("late.mkv", [50]), ("a.ts", [9, 9]), ("b.ts", [9, 500]), ("a.mp4", [0])])
def test_sound_is_timed_from_the_first_frame(tmp_path, name, starts):
    samples = np.concatenate([0 * hiss(2), hiss(1), 0 * hiss(1)])
    path, codec = tmp_path / name, "mp2" if name.endswith("ts") else "aac"
    path.write_bytes(b"".join(with_sound(path, samples, codec, start, delay=1).read_bytes() for start in starts))
    whole, last = (np.frombuffer(one, np.int16) for one in sound.read(path, 0, [(0, 10), (2, 10)]))
    loud = np.abs(whole).reshape(20, -1).mean(axis=1) > 500  # by half seconds
    assert np.flatnonzero(loud).tolist() == [6, 7, 16, 17][: 2 * len(starts)] and (whole[2 * RATE :] == last).all()


@pytest.mark.slow
def test_another_server_gets_the_words_and_a_shardchat_does_not_add_them_again(serve, script, subtitled, tmp_path):
    with StandIn(video="refuses") as other, shardchat.connect(other.url, api_key="secret") as model:
        assert model.ask("What is said?", subtitled).transcript[1].text == "Mind the step."
        assert WORDS in other.streams[0]["messages"][0]["content"][-1]["text"]
    server, loud = serve(), with_sound(subtitled, hiss(3))
    with shardchat.connect(server.url) as model:
        reply = model.ask("What is said?", loud)
    assert script.with_words[0].messages[0].text.count(WORDS) == 1 and len(reply.transcript) == 2
    assert not [note for note in reply.notes if "sound" in note]
    direct = server.chat(asking("Well?", part(loud, "video")), extra_body={"speech": "off"})
    assert direct.transcript == [] and "nobody listened" in direct.notes[0]


@pytest.mark.slow
def test_the_page_takes_subtitles_with_a_video_and_shows_the_words(serve, person, subtitled):
    (words := subtitled.with_name("downloaded.srt")).write_text(SRT.replace("Hello", "1 < 2 &lt;b&gt;"))
    me = person(serve().url)
    assert "Mind the step." in me.ask("What is said?", subtitled, words)
    me.page.locator(".spoken summary").click()
    expect(me.page.locator(".spoken li").first).to_contain_text("1 < 2 <b> there.")
    me.page.locator(".spoken li button").last.click()
    me.page.wait_for_function("() => document.querySelector('.files video').currentTime >= 2")
    with me.page.expect_download() as download:
        me.from_menu("Export as Markdown")
    assert "What is said · talk.mp4" in download.value.path().read_text()
    me.button("Undo").click()
    expect(me.thumbnails).to_have_count(2)
    me.page.get_by_role("tab", name="Generation").click()
    me.choose("Speech", "Off")
    assert "Mind the step." not in me.ask("And now?")


def speaking(folder, seconds, lines):
    samples = hiss(seconds) // 30
    for time, (voice, text) in lines.items():
        subprocess.run(["espeak-ng", "-v", voice, "-s", "140", "-w", folder / "line.wav", text], check=True)
        with wave.open(str(folder / "line.wav")) as file:
            line, step = np.frombuffer(file.readframes(-1), np.int16), file.getframerate() / RATE
        line = np.interp(np.arange(0, len(line), step), np.arange(len(line)), line)
        samples[time * RATE : time * RATE + len(line)] = line
    return with_sound(folder / "speech.mkv", samples, "flac")


@pytest.mark.slow
@needs_whisper
def test_whisper_gives_words_at_their_times_once_and_resumes_after_a_stop(tmp_path):
    lines = {
        5: ("en-us", "Please open the door."),
        23: ("en-us", "Thank you very much."),
        60: ("de", "Guten Morgen, meine Damen und Herren."),
    }
    video, steps, stop = Attachment(speaking(tmp_path, 80, lines), "speech.mkv"), [], threading.Event()
    with managing(tmp_path / "cache", speech_model=WHISPER) as manager:
        with pytest.raises(CancelledError):
            transcribe(manager, video, stop, lambda step: step.done == 2 and stop.set())
        cues = transcribe(manager, video, NEVER, steps.append).cues
    assert steps[0] == Progress("listen", 0, 2) and not listening()
    for cue, time, word in zip(cues, lines, ["door", "very much", "morgen"], strict=True):
        assert abs(cue.start - time) < 0.5 and cue.end < time + 4 and word in cue.text.lower()
    with managing(tmp_path / "cache", speech_model=WHISPER) as manager:
        reply = ask(manager, user(Attachment(video.path, "copy", Selection(20, 30)), "What is said?"))
        assert [one.text for one in reply.transcript] == [cues[1].text] and not listening()


@pytest.mark.slow
def test_a_hiss_needs_no_whisper_and_one_that_fails_is_a_note_or_an_error(tmp_path):
    (broken := tmp_path / "broken").mkdir()
    (broken / "config.json").write_text("{}")
    noise = with_sound(tmp_path / "hiss.mp4", hiss(8))
    question = user(speaking(tmp_path, 4, {1: ("en-us", "Please open the door.")}), "What is said?")
    with managing(speech_model=str(broken)) as manager:
        answer = manager.submit(Request((question,)))
        until(listening)
        assert ask(manager, Message("user", ("Hi",))).text
        answer.cancel()
        until(lambda: not listening())
        assert "No speech was found" in ask(manager, user(noise, "Well?"), speech="on").notes[-1]
        assert "not a Whisper checkpoint" in ask(manager, question).notes[0]
        with pytest.raises(UserError, match="not a Whisper checkpoint"):
            ask(manager, question, speech="on")
