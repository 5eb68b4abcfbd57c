"""A recorder's files: their order, their times of day, and one range across them."""

import csv
import io
import json
import threading

import pytest

from models.backends.estimate import EstimatedFormat
from models.conversation import Attachment, Request, question
from models.errors import UserError
from models.media.fit.fitter import open_files
from models.media.footage import start_time
from models.media.footage.recordings import Recording, corrected
from models.media.footage.time_range import TimeRange, divide
from models.selection import Selection
from models.serving.prepare import by_opening, prepare
from models.tasks.scan.formats import FORMATS
from models.tasks.scan.timeline import Timeline, Window
from tests.support import clips, program
from tests.support.harness import LOADER
from tests.support.tab import Tab, picked

MORNING = "2026-12-25T08:20:00"
NAMES = ("20261225_235950.mp4", "20261225_235956.mp4", "20261226_000100.mp4")


@pytest.fixture(scope="module")
def night(tmp_path_factory):
    """Three files of six seconds. The second runs past midnight, and the third comes after a gap."""
    folder = tmp_path_factory.mktemp("night")
    return [clips.clip(folder / name, 6) for name in NAMES]


@pytest.fixture
def beijing(time_zone):
    time_zone("CST-8")


def test_a_name_gives_the_time_of_day(beijing):
    dated = [
        *("20261225_082000.mp4", "2026-12-25 08-20-00.mkv", "VID_20261225_082000.mp4", "2026_1225_082000_001F.MP4"),
        *("ch01_20261225082000_20261225083000.mp4", "DJI_20261225082000_0001_D.MP4", "FILE261225-082000F.MP4"),
        *(
            "Screen Recording 2026-12-25 at 8.20.00\u202fAM.mov",
            "2026年12月25日 上午8点20分.mp4",
            "2026-12-25 08.20.mp4",
        ),
        *("PXL_20261225_002000123.mp4", "2026-12-25T00-20-00Z.webm", "2026-12-25/08-20-00.mp4", "20261225T082000.ts"),
        "2026-12-25_09-00-00/2026-12-25_08-20-00-front.mp4",
    ]
    undated = [
        "8点20-8点24.mp4",
        "８点２０.mp4",
        "08.20.00-08.25.00[M].mp4",
        "ScreenRecording_12-25-2026 08-20-00_1.MP4",
    ]
    neither = [
        *("1766650800123.mp4", "20261325_082000.mp4", "20261225_256100.mp4", "7312202612250820001234.mp4"),
        *("VID-20261225-WA0001.mp4", "IMG_20261225_0001.mov", "2026-12-25.mp4", "3点建议.mp4", "10-12-25.mp4"),
        *("1920x1080_30fps.mp4", "20261225_082000/clip.mp4", "GOPR0820.MP4"),
    ]
    expected = dict.fromkeys(dated, MORNING) | dict.fromkeys(undated, "08:20:00") | dict.fromkeys(neither, "")
    expected |= {"晚上8点半.mp4": "20:30:00", "Recording 2026-12-25 at 8.20.00 PM.mov": "2026-12-25T20:20:00"}
    assert {name: start_time.read_names([name])[0].clock for name in expected} == expected


def test_creation_time_is_utc_and_a_muxers_default_is_none(beijing):
    assert start_time.in_metadata({"creation_time": "2026-12-25T00:20:00.000000Z"}) == MORNING
    apple = {"com.apple.quicktime.creationdate": "2026-12-25T08:20:00-0500", "creation_time": "2026-12-25T13:20:00Z"}
    assert start_time.in_metadata(apple) == MORNING
    for stamp in ("1904-01-01T00:00:00Z", "1970-01-01T00:00:00.000000Z", "yesterday", "2026-12-25"):
        assert start_time.in_metadata({"creation_time": stamp}) == ""


def footage(*clocks, seconds=46, source="name"):
    return [
        Recording(f"{n}.mp4", n * seconds, (n + 1) * seconds, n, clock, source if clock else "")
        for n, clock in enumerate(clocks)
    ]


PLAIN, GAPS = footage("", "", ""), footage(MORNING, "2026-12-25T08:20:46", "2026-12-25T08:30:00")
MIDNIGHT, WHOLE = footage("23:59:30", "00:00:16"), (None, None)


def test_a_range_runs_across_the_files_in_either_kind_of_time():
    for files, start, end, parts, said in [
        (PLAIN, "1:00", "1:10", [None, (14, 24), None], ""),
        (PLAIN, "40", "", [(40, None), WHOLE, WHOLE], ""),
        (PLAIN, "", "46", [WHOLE, None, None], ""),
        (PLAIN, "each 0:10", "20", [(10, 20)] * 3, ""),
        (GAPS, "1:00", "1:10", [None, (14, 24), None], ""),
        (GAPS, "0:10", "9:00", [(10, None), WHOLE, WHOLE], ""),
        (GAPS, "8:21:00", "8:30:10", [None, (14, None), (None, 10)], "read as times of day"),
        (GAPS, "", "8:21", [WHOLE, (None, 14), None], "read as times of day"),
        (GAPS, "8点25", "", [None, None, WHOLE], "read as times of day"),
        (GAPS, "2026-12-25 8:21 am", "8:22", [None, (14, None), None], "2026-12-25 08:22:00"),
        (MIDNIGHT, "23:59:50", "0:00:20", [(20, None), (None, 4)], "23:59:50 – 00:00:20"),
        (MIDNIGHT, "0:00:20", "0:00:30", [(20, 30), None], "put @ before it"),
        (MIDNIGHT, "@0:00:20", "0:00:30", [None, (4, 14)], "read as times of day"),
        (footage(MORNING, "2026-12-26T08:20:00"), "8:20:10", "8:20:20", [(10, 20), None], "another day"),
    ]:
        selection = divide(files, *TimeRange.parse(start, end))
        notes = " ".join(selection.notes)
        assert selection.parts == parts and said in notes and bool(said) == bool(notes), (start, end, selection)


def test_a_range_that_holds_nothing_says_what_there_is():
    for files, start, end, said in [
        (PLAIN, "3:00", "", "2:18 long"),
        (PLAIN, "@8:20", "", "not known when '0.mp4' starts"),
        (GAPS, "8:25:00", "8:26:00", "2026-12-25 08:20:00 – 08:21:32, 2026-12-25 08:30:00 – 08:30:46"),
        (GAPS, "8:30:10", "8:21:00", "holds nothing"),
        (GAPS, "22:00", "", "holds nothing"),
        (GAPS, "@9:00", "", "holds nothing"),
        (GAPS, "10", "@8:21", "Give both in the same way"),
    ]:
        with pytest.raises(UserError, match=said):
            divide(files, *TimeRange.parse(start, end))


def test_a_correction_keeps_real_gaps_and_no_others():
    def clocks(files):
        return [one.clock for one in corrected(files, {0: "9:00"})]

    assert clocks(GAPS) == ["2026-12-25T09:00:00", "2026-12-25T09:00:46", "2026-12-25T09:10:00"]
    exported = footage(MORNING, MORNING, MORNING, source="metadata")
    assert clocks(PLAIN) == clocks(exported) == ["09:00:00", "09:00:46", "09:01:32"]


def prompt_of(paths, start=None, end=None, clock=""):
    request = Request((question("When?", [Attachment(path, path.name) for path in paths]),))
    request = prepare(request, by_opening(LOADER), Selection(clock=clock), TimeRange(start, end), True).request
    [message] = open_files(EstimatedFormat(4096), request, LOADER, threading.Event())
    return [part if isinstance(part, str) else part.index for part in message.parts], " ".join(request.notes)


def test_the_model_is_told_each_videos_name_and_start(night, files, tmp_path):
    parts, notes = prompt_of([files["photo"], *night], 8.0, 14.0)
    assert parts[::2] == [0, 2, 3] and f"'{NAMES[0]}' was left out" in notes and "from the file's name" in notes
    assert parts[1].startswith(f'Video 2 of 3, "{NAMES[1]}", starts at 0:06 (time of day 2026-12-25 23:59:56).')
    assert "each 0:01" in prompt_of(night, 1.0, 2.0)[1]
    assert prompt_of(night[:1])[0] == [0, "When?"]
    assert "08:20:00" in prompt_of(night[:1], clock="8:20")[0][0]
    tagged = clips.clip(tmp_path / "a.mp4", 1, prepare=lambda s: s.container.metadata.update(creation_time=MORNING))
    assert "creation time" in prompt_of([tagged])[1] and not prompt_of([files["clip"]])[1]


def test_a_scans_files_have_the_time_of_day_beside_the_seconds():
    van = Window(start=46, end=92, still=False, timestamps=(50,), file="1.mp4", text="A van")
    timeline = Timeline(duration=138, files=GAPS, windows=[van])
    [window] = json.loads(FORMATS[".json"](timeline))["windows"]
    assert (window["start"], window["clock_end"]) == (46, "2026-12-25T08:21:32")
    [row] = csv.DictReader(io.StringIO(FORMATS[".csv"](timeline)))
    assert row["clock_start"] == "2026-12-25 08:20:46" and "08:20:46-08:21:32" in FORMATS[".md"](timeline)
    assert "00:00:46,000 --> 00:01:32,000\n08:20:46 A van" in FORMATS[".srt"](timeline)


def test_the_page_runs_a_range_across_midnight_and_takes_a_correction(serve, night):
    server = serve(media_dir=[night[0].parent])
    with Tab(server) as tab, Tab(server, browser="b") as stranger:
        answer = tab.ask("When?", files=picked(*night), start="23:59:58", end="0:00:01")
        [shown], [seen] = answer["reply"]["videos"], answer["reply"]["media"]
        assert (shown["index"], shown["offset"], seen["timestamps"][0]) == (1, 6, 2)
        assert shown["clocks"][-1] == "2026-12-26T00:00:01" and "times of day" in " ".join(answer["reply"]["notes"])
        assert [one["index"] for one in tab.ask("And?", start="0:11")["reply"]["media"]] == [1, 2]
        assert "holds nothing" in tab.refused("send", text="?", start="@0:00:30", end="0:00:40")

        [owner] = server.state.saved.history.owners().values()
        asked = server.state.saved.history.load(owner, tab.conversation).entries[0]
        assert "not a time of day" in tab.refused("clock", target=asked.files[0].id, clock="noon")
        tab.act("clock", target=asked.files[0].id, clock="2026-12-25 8:20")
        assert "08:20:08" in tab.look()["entries"][1] and "08:20:08" in tab.act("export", target="md")["text"]
        box = tab.act("edit", target=asked.id)
        assert (box["range"]["start"], box["files"][0]["selection"]["clock"]) == ("23:59:58", "2026-12-25T08:20:00")

        stranger.conversation = tab.conversation
        assert "is private" in stranger.look()["welcome"] and "When?" not in json.dumps(stranger.look())
        tab.act("delete")
        assert "private" not in stranger.look()["welcome"]


@pytest.mark.slow
def test_ask_scan_and_python_on_another_server(serve, script, night, tmp_path):
    import shardchat

    server, attach = serve(), [word for path in night for word in ("--attach", path)]
    where = ["--backend", server.url + "/v1", "--data-dir", tmp_path / "own", "--json"]
    done = program.run(
        "ask", "When?", *attach, "--clock", "8:20", "--from", "8:20:08", "--to", "8:20:10", *where, here=True
    )
    [shown] = json.loads(done.stdout)["videos"]
    assert (shown["index"], shown["clock_source"], shown["clocks"][0][-8:]) == (1, "shifted", "08:20:08")
    assert NAMES[1] in script.requests[-1].messages[-1].text

    with shardchat.connect(server.url + "/v1", data_dir=tmp_path / "own") as model:
        chat = model.chat()
        assert [one.offset for one in chat.ask("When?", *night).videos] == [0, 6, 12]
        assert script.requests[-1].messages[-1].text.count("starts at") == 3
        assert chat.ask("And?", night[0], clock="7:00 pm").videos[-1].clock == "2026-12-25T19:00:00"
        found = model.scan(night[0].parent, start="23:59:58", end="0:01:02")
        assert (found.windows[0].start, found.windows[-1].end) == (8, 14)
        assert found.windows[-1].clock_end == "2026-12-26T00:01:02"
        with pytest.raises(shardchat.Error, match="not a time of day"):
            model.scan(night[0], clock="25:00")
