"""A recorder's folder: its cameras, its gaps, and files that come and go."""

import io
import os
import shutil
import zipfile
from pathlib import Path

import av
import pytest

import shardchat
from models.conversation import Attachment
from models.media import frames
from models.media.footage import cameras
from models.media.footage.coverage import Coverage
from models.media.footage.recordings import Recording
from models.serving.manager import make_backend
from models.tasks.clips import ClipWriter
from models.tasks.scan.timeline import Timeline
from models.utils.time_of_day import times_named
from tests.support import camera, clips, program
from tests.support.camera import Event, changes_in
from tests.support.scripted import InProcess
from tests.support.tab import Tab, picked
from tests.support.watchman import Watchman, scan
from webapp.scans.context import places_named

FIND = ("--find", "a red thing")


@pytest.fixture
def berlin(time_zone):
    time_zone("CET-1CEST,M3.5.0,M10.5.0/3")


def read(*names, seconds=30):
    files = [Attachment(Path("/nvr", name), name) for name in sorted(names)]
    placed, notes = cameras.Paths(list(enumerate(files))).arrange(True, dict.fromkeys(range(len(files)), seconds))
    return [(one.camera, one.clock.removeprefix("2026-")) for one in placed], " ".join(notes)


@pytest.mark.parametrize(
    ("names", "expected", "note"),
    [
        (
            ["2026-01-15/07/porch/20.00.mp4", "2026-01-15/23/porch/00.10.mp4", "2026-01-15/07/yard/20.00.mp4"],
            [("porch", "01-15T08:20:00"), ("porch", "01-16T00:00:10"), ("yard", "01-15T08:20:00")],
            "Frigate",
        ),
        (["2026-01-15/08-20-00.mp4", "2026-01-16/08-10-10.mp4"], [("", "01-15T08:20:00"), ("", "01-16T08:10:10")], ""),
        (["2026-01-15/gate/082000.mp4"], [("", "01-15T08:20:00")], ""),
        (
            ["Side Gate - 3-4-2026, 9.05.30pm.mp4", "Front Gate - 3-4-2026, 9.05.30pm - 3-4-2026, 9.06.00pm.mp4"],
            [("Front Gate", "03-04T21:05:30"), ("Side Gate", "03-04T21:05:30")],
            "month first",
        ),
        (["a 13.4.2026 09.00.00.mp4", "a 3.4.2026 09.00.00.mp4"], [("", "04-03T09:00:00"), ("", "04-13T09:00:00")], ""),
        (
            [f"SentryClips/2026-01-15_08-30-00/2026-01-15_08-20-00-{name}.mp4" for name in ("back", "left_repeater")],
            [("back", "01-15T08:20:00"), ("left_repeater", "01-15T08:20:00")],
            "",
        ),
        (
            [f"NVR_ch{n}_main_20260115082000_20260115083000.dav" for n in (1, 2)],
            [("ch1", "01-15T08:20:00"), ("ch2", "01-15T08:20:00")],
            "",
        ),
        (
            [f"2026-01-15/00{n}/dav/0{n}/0{n}.20.00-0{n}.25.00[M][0@0][0].dav" for n in (1, 2)],
            [("001", "01-15T01:20:00"), ("002", "01-15T02:20:00")],
            "",
        ),
        (
            ["2026_0115_082000_001F.MP4", "2026_0115_082000_002R.MP4", "2026_0115_082100_003F.MP4"],
            [("F", "01-15T08:20:00"), ("F", "01-15T08:21:00"), ("R", "01-15T08:20:00")],
            "",
        ),
        (
            ["RecM01_20260115_082000_082500_6D28808_1A468F9.mp4", "RecM01_20260115_090000_090500_6D28808_B7C0D1.mp4"],
            [("", "01-15T08:20:00"), ("", "01-15T09:00:00")],
            "",
        ),
        (["1_20260115_082000.mp4", "2_20260115_083000.mp4"], [("", "01-15T08:20:00"), ("", "01-15T08:30:00")], ""),
        (["00-00-30.mp4", "23-59-30.mp4"], [("", "23:59:30"), ("", "00:00:30")], "begin with '23-59-30.mp4'"),
        (["0点10.mp4", "23点50.mp4"], [("", "23:50:00"), ("", "00:10:00")], "begin with"),
        (["000001.mp4", "000002.mp4"], [("", "")] * 2, ""),
        (["10-12-25.mp4", "11-12-25.mp4"], [("", "")] * 2, ""),
        (["a.mp4", "b.mp4"], [("", "")] * 2, ""),
        (["100GOPRO/GX010041.MP4", "101GOPRO/GX010042.MP4"], [("", "")] * 2, ""),
        (["gate_1.mp4", "gate_2.mp4", "yard_1.mp4", "yard_2.mp4"], [("gate", "")] * 2 + [("yard", "")] * 2, ""),
    ],
)
def test_paths_tell_the_camera_and_the_start(berlin, names, expected, note):
    found, notes = read(*names)
    assert found == expected and note in notes


def minutes(form, *numbers):
    return [form.format(f"20260115_08{number:02}00") for number in numbers]


def tesla(*numbers, sides=("back", "front")):
    folder = "SentryClips/2026-01-15_08-30-00"
    return [f"{folder}/2026-01-15_08-{number}-00-{side}.mp4" for side in sides for number in numbers]


EVENT = "SentryClips/2026-01-15_08-30-00/event.mp4"
EXPORT = "{}_20260115_08{}00-20260115_083000_{}.mp4".format
FOLDERS = {  # the files, and each one's camera and minute after 8:00, in order
    "event": ([*tesla(20, 21), EVENT], "back 20, back 21, front 20, front 21, "),
    "remark": (
        [*tesla(20, 22), *tesla(21, sides=("back", "front_thief 2"))],
        "back 20, back 21, back 22, front 20, front 21, front 22",
    ),
    "remark first": ([*minutes("{}.mp4", 20, 22), *minutes("thief_{}.mp4", 21), "a.mp4"], "20, 21, 22, "),
    "renamed": (
        [*tesla(20, 22), *tesla(21, sides=("back", "thief"))],
        "back 20, back 21, back 22, front 20, front 21, front 22",
    ),
    "copy": ([*minutes("{}.mp4", 20, 21), *minutes("{} - Copy.mp4", 21)], "20, 21, 21"),
    "odd at the top": ([*minutes("a/b/{}_F.mp4", 20, 21), *minutes("a/b/{}_R.mp4", 20), "x.mp4"], "F 20, F 21, R 20, "),
    "odd among channels": (
        [*minutes("NVR_ch1_main_{}.dav", 20, 21), *minutes("NVR_ch2_main_{}.dav", 20, 21), *minutes("VID_{}.mp4", 9)],
        "ch1 20, ch1 21, ch2 20, ch2 21, VID 09",
    ),
    "longer name": (
        [*minutes("gate_{}.mp4", 20, 21), *minutes("side_gate_{}.mp4", 40)],
        "gate 20, gate 21, side_gate 40",
    ),
    "frigate remark": (["2026-01-15/07/porch/20.00.mp4", "2026-01-15/07/porch/21.00_thief.mp4"], "20, 21"),
    "numbered": ([*minutes("Camera001_{}.mp4", 20), *minutes("Camera002_{}.mp4", 20)], "Camera001 20, Camera002 20"),
    "addresses": (
        [*minutes("192.168.1.64_01_{}.mp4", 20, 21), *minutes("192.168.1.108_01_{}.mp4", 20)],
        "192.168.1.108_01 20, 192.168.1.64_01 20, 192.168.1.64_01 21",
    ),
    "overlap": (
        ["101_20260115_082000_7001.mp4", "101_20260115_082100_7003.mp4", "201_20260115_082010_7002.mp4"],
        "101 20, 101 21, 201 20",
    ),
    "hex": (
        [*minutes("a1b2c3d4_{}.mp4", 20, 21), *minutes("e5f6a7b8_{}.mp4", 20)],
        "a1b2c3d4 20, a1b2c3d4 21, e5f6a7b8 20",
    ),
    "one count": ([f"20260115_082{n // 2}00_{n:04}.mp4" for n in range(4)], "1 20, 1 21, 2 20, 2 21"),
    "serials": ([f"20260115_082{n}00_{n:04}.mp4" for n in range(3)], "20, 21, 22"),
    "parking": ([*minutes("gate/{}.mp4", 20), *minutes("parking/{}.mp4", 30)], "gate 20, parking 30"),
    "renamed folder": ([*tesla(20), "SentryClips/thief/2026-01-15_08-21-00-back.mp4"], "back 20, back 21, front 20"),
    "rooms": ([*minutes("101_gate/{}.mp4", 20), *minutes("102_yard/{}.mp4", 20)], "101_gate 20, 102_yard 20"),
    "remark before": ([*minutes("gate_{}.mp4", 20, 21), *minutes("thief_gate_{}.mp4", 22)], "20, 21, 22"),
    "random": (["gate-1768461600.123456-abcxyz.mp4", "gate-1768461660.223456-k3j2h1.mp4"], "20, 21"),
    "gopro": (["GX010041.MP4", "GX020041.MP4"], ", "),
    "old exports": ([f"gate_2026_01_15_08_{n}0__2026_01_15_08_{n}5.mp4" for n in (2, 3)], "20, 30"),
    "parked": ([*minutes("Movie/{}.mp4", 30), *minutes("Movie/Parking/{}.mp4", 20)], "20, 30"),
    "exports": (
        [EXPORT("front_door", 20, "kqzwxy"), EXPORT("front_door", 25, "7h2x9k"), EXPORT("yard", 20, "abc123")],
        "front_door 20, front_door 25, yard 20",
    ),
    "tapo": (["1768461600-1768461604.mp4", "1768461660-1768461700.mp4"], "20, 21"),
    "milliseconds": (["gate-1768461600000.mp4", "yard-1768461660000.mp4"], "gate 20, yard 21"),
    "blackvue": (
        [f"20260115_082{n}00_{kind}{side}.mp4" for n, kind in enumerate("NI") for side in "FR"],
        "F 20, F 21, R 20, R 21",
    ),
    "viofo": (
        ["20260115_082000_0001F.MP4", "20260115_082100_0002PF.MP4", "20260115_082100_0003PR.MP4"],
        "F 20, F 21, R 21",
    ),
    "70mai": (["Normal/NO20260115-082000-000001F.MP4", "Parking/PA20260115-082100-000002F.MP4"], "20, 21"),
    "yi": (["2026Y01M15D08H/E159M00S60.mp4", "2026Y01M15D08H/E022M37S23.mp4"], "22, 59"),
    "blink": (["2026-01-15T07_20_04+00_00.mp4", "2026-01-14T23_21_54-0800.mp4"], "20, 21"),
    "unifi": ([f"Gate (9f3c) - 2026-01-15 - {time}.mp4" for time in ("09.20.00+0200", "09.21.00+0200")], "20, 21"),
    "old tesla": (["2026-01-15_08-20-front.mp4", "2026-01-15_08-21-36-front.mp4"], "20, 21"),
}


@pytest.mark.parametrize("case", FOLDERS)
def test_cameras_go_by_what_most_names_share_and_by_overlaps(berlin, case):
    names, expected = FOLDERS[case]
    found, _ = read(*names, seconds=60)
    assert ", ".join(f"{name} {clock.removeprefix('01-15T08:')[:2]}".strip() for name, clock in found) == expected


@pytest.mark.parametrize(
    ("day", "times"),
    [
        ("20260329", "015800 015900 030000 030100"),
        ("20260329", "015900 020000 020100"),  # a camera that did not follow
        ("20261025", "025810 025910 020010 020110"),
        ("20261025", "025900 030000 030100"),  # nor this one
    ],
)
def test_local_names_have_no_gap_where_the_clocks_change(berlin, day, times):
    found, _ = read(*(f"{day}_{time}.mp4" for time in times.split()), seconds=60)
    recordings = [Recording("", 60 * n, 60 * n + 60, n, f"2026-{clock}", "name") for n, (_, clock) in enumerate(found)]
    assert [clock[6:14].replace(":", "") for _, clock in found] == times.split() and not Coverage(recordings).gaps


def filled(folder, film, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(film, folder / name)
    return folder


@pytest.mark.slow
def test_a_scan_goes_by_instants_when_the_clocks_go_back(berlin, films, tmp_path):
    names = [
        f"2026-10-25/{hour}/porch/{time}.mp4" for hour, time in [("00", "59.51"), ("00", "59.57"), ("01", "00.03")]
    ]
    folder = filled(tmp_path / "nvr", films["empty"], *names, "2026-10-25/01/porch/30.00.mp4")
    with Watchman() as server:
        found = scan(server, tmp_path, folder)
        ranged = scan(server, tmp_path, folder, "--from", "@2:30:01", "--to", "2:30:03")
        moved = scan(server, tmp_path, folder, "--clock", "2:59:50")
    assert [one["clock"][11:] for one in found["files"]] == ["02:59:51", "02:59:57", "02:00:03", "02:30:00"]
    assert [(gap["clock_start"][11:], gap["clock_end"][11:]) for gap in found["gaps"]] == [("02:00:09", "02:30:00")]
    assert (ranged["windows"][-1]["end"], moved["files"][2]["clock"][11:], len(moved["gaps"])) == (21, "02:00:02", 1)
    timeline = Timeline(duration=6, files=[Recording("", 0, 7200, 0, "2026-10-25T02:00:00+02:00")])
    assert places_named(timeline, "Who came at 02:10?") == [600, 4200]


@pytest.mark.slow
def test_the_clock_is_for_the_earliest_frame_of_any_camera(films, tmp_path):
    folder = filled(tmp_path / "nvr", films["empty"], "101_20260115_082002.mp4", "201_20260115_082000.mp4")
    with Watchman() as server:
        found = scan(server, tmp_path, folder, "--clock", "9:00")
        assert [one["file"][:3] for one in scan(server, tmp_path, folder, "--camera", "201")["files"]] == ["201"]
    assert [(one["camera"], one["clock"][11:]) for one in found["files"]] == [("101", "09:00:02"), ("201", "09:00:00")]
    assert "(camera 201) starts at 2026-01-15 09:00:00, as you gave it" in " ".join(found["notes"])


def test_a_question_names_times_of_day():
    def named(text):
        return [f"{moment:%H:%M}" for moment in times_named(text)]

    assert named("Did anyone come at three?") == named("三点有人来吗") == ["03:00", "15:00"]
    assert named("At 3 pm, or at 03:10?") == ["15:00", "03:10"] and named("Were there two cars this afternoon?") == []


@pytest.fixture(scope="module")
def films(tmp_path_factory):
    """Six seconds each. A red thing is in view at the end of one, and at the start of the other."""
    folder = tmp_path_factory.mktemp("films")
    events = {"ends": Event(4, seconds=9), "begins": Event(0), "empty": Event(99)}
    return {name: camera.film(folder / f"{name}.mp4", 6, [one], dusk=0, clock=0) for name, one in events.items()}


@pytest.fixture
def night(films, tmp_path):
    """The gate's first two files follow on. Its last two, and the two cameras, do not."""
    names = {
        "gate/20260115_005954.mp4": "ends",
        "gate/20260115_010000.mp4": "begins",
        "gate/20260115_010006.mp4": "ends",
        "gate/20260115_050000.mp4": "begins",
        "gate/20260115_050006.mp4": "ends",
        "porch/20260115_020000.mp4": "begins",
    }
    for name, film in names.items():
        (path := tmp_path / "nvr" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(films[film], path)
    return tmp_path / "nvr"


@pytest.mark.slow
def test_nothing_is_joined_across_a_gap_or_a_camera(night, tmp_path):
    (night / "gate/@eaDir").mkdir()
    shutil.copy(night / "gate/20260115_005954.mp4", night / "gate/@eaDir/SYNOPHOTO_FILM_M.mp4")
    shutil.copy(night / "gate/20260115_005954.mp4", night / "gate/proxy.lrv")
    outputs = ["--clips", night / "clips", "--pad", 1, "--output", tmp_path / "report.html"]
    with Watchman() as server:
        found = scan(server, tmp_path, night, *FIND, *outputs)
        assert scan(server, tmp_path, night, *FIND, *outputs)["matches"] == found["matches"]
        porch = scan(server, tmp_path, night, *FIND, "--camera", "Porch")
        assert "gate, porch" in scan(server, tmp_path, night / "gate", night / "porch", "--camera", "x", status=2)
    assert [
        (one["camera"], one["clock_start"][11:18], round(one["end"] - one["start"])) for one in found["matches"]
    ] == [
        ("gate", "00:59:5", 4),
        ("gate", "01:00:0", 2),
        ("porch", "02:00:0", 2),
        ("gate", "05:00:0", 2),
        ("gate", "05:00:0", 2),
    ]
    assert found["matches"][2]["file"] == porch["matches"][0]["file"] == "porch/20260115_020000.mp4"
    assert found["gaps"] == [
        {"camera": "gate", "clock_start": "2026-01-15T01:00:12", "clock_end": "2026-01-15T05:00:00"}
    ]
    assert all(one["end"] > one["start"] for one in found["windows"]) and len(found["files"]) == 6
    assert "'proxy.lrv'" in str(found["notes"]) and "SYNO" not in str(found)
    lengths = {}
    for clip in sorted((night / "clips").iterdir()):
        with av.open(str(clip)) as container:
            lengths[clip.name] = round(container.duration / av.time_base)
    assert list(lengths.values()) == [6, 3, 3, 3, 3] and "2026-01-15_02-00-00_porch.mp4" in lengths
    report = (tmp_path / "report.html").read_text()
    assert report.count("data:image/jpeg") == 5 and 'class="gap"' in report and "<script" not in report


def test_only_a_new_file_costs_requests_and_the_summary_knows_what_was_not_seen(night, films, tmp_path):
    with Watchman() as server, shardchat.connect(server.url, data_dir=tmp_path) as model:
        model.scan(night)
        (night / "gate/20260115_005954.mp4").unlink()
        (night / "gate/20260115_060000.mp4").write_text("damaged")
        shutil.copy(films["empty"], night / "gate/20260115_070000.mp4")
        server.asked.clear()
        found = model.scan(night)
    [(_, pictures), (summary, _)] = server.asked
    assert pictures == 1 and found.left_out == ["gate/20260115_060000.mp4"] and found.gaps[1].camera == "gate"
    assert "Nothing was recorded by gate from 2026-01-15 01:00:12 to 05:00:00" in summary
    assert "could not be watched: gate/20260115_060000.mp4" in summary
    assert (
        summary.index("01:00:06") < summary.index("02:00:00-02:00:01, camera porch") < summary.index("[2026-01-15 05")
    )


@pytest.mark.slow
def test_a_file_that_is_deleted_during_a_scan_is_left_out(night, tmp_path, monkeypatch):
    def after_deleting(loader, media, *arguments, usual=frames.pictures):
        if "porch" in media.attachment.name:
            os.remove(media.attachment.path)
        return usual(loader, media, *arguments)

    camera.film(night / "porch/20260115_020000.mp4", 3, seed=1)
    monkeypatch.setattr(frames, "pictures", after_deleting)
    with Watchman() as server:
        found = scan(server, tmp_path, night, *FIND)
    assert found["left_out"] == ["porch/20260115_020000.mp4"] and len(found["matches"]) == 4
    assert "'porch/20260115_020000.mp4' cannot be used" in str(found["notes"])


@pytest.mark.slow
def test_the_page_resumes_without_a_deleted_file_once_its_backend_is_up(night, tmp_path):
    def state(tab):
        return tab.exported()[-1]["scan"]

    with Watchman() as first:
        first.stalls, flags = True, {"backend": first.url, "media_dir": [night]}
        with InProcess(tmp_path / "data", make_backend, **flags) as server, Tab(server) as tab:
            scan_id = tab.act("scan", files=picked(night), find="a red thing")["answer"]
            program.until(lambda: first.asked)
    (night / "porch/20260115_020000.mp4").unlink()
    with (
        InProcess(tmp_path / "data", make_backend, wait=False, **flags) as server,
        Tab(server, "a", tab.conversation) as tab,
    ):
        program.until(lambda: "Waiting for a model" in tab.post("scan", scan=scan_id).json()["progress"])
        with Watchman(port=first.server_port) as second:
            program.until(lambda: state(tab)["state"] != "running")
            assert (state(tab)["state"], state(tab)["left_out"]) == ("finished", ["porch/20260115_020000.mp4"])
            archive = tab.http.get(f"/page/clips/{tab.conversation}/{scan_id}").content
            assert len(zipfile.ZipFile(io.BytesIO(archive)).namelist()) == 4
            notes = tab.ask("Did anyone come at three?")["reply"]["notes"]
            assert "Nothing was recorded from 2026-01-15 01:00:12 to 2026-01-15 05:00:00." in notes
            assert "Nothing was recorded from 2026-01-15 01:00:12" in str(second.bodies[-1]["messages"][1])


@pytest.mark.slow
def test_gopro_chapters_follow_on_in_the_order_of_recording(tmp_path, berlin):
    for name, minute in (("GX010041", 0), ("GX020041", 0), ("GX010042", 30)):
        tags = {"creation_time": f"2026-01-15T07:{minute:02}:00Z"}
        clips.clip(
            tmp_path / f"{name}.MP4", 2, format="mp4", prepare=lambda s, tags=tags: s.container.metadata.update(tags)
        )
    with Watchman() as server:
        found = scan(server, tmp_path / "data", tmp_path)
    assert [(one["file"][:8], one["clock"][11:]) for one in found["files"]] == [
        ("GX010041", "08:00:00"),
        ("GX020041", "08:00:02"),
        ("GX010042", "08:30:00"),
    ]
    assert [gap["clock_start"][11:] for gap in found["gaps"]] == ["08:00:04"]


@pytest.mark.parametrize("clock", [0, 0.06])
def test_a_bush_in_the_wind_hides_nothing_beside_it(tmp_path, clock):
    events = [Event(8.1, 0.3, 0.5), Event(15.1, 0.5, 0.5, speed=0.05)]
    times = changes_in(camera.film(tmp_path / "a.mp4", 24, events, dusk=0, clock=clock, bush=(92, 260)))
    assert all(any(event.holds(time) for time in times) for event in events)
    assert all(any(event.start <= time < event.start + 2.6 for event in events) for time in times)


def test_two_ranges_of_one_file_may_have_another_file_between_them(films, tmp_path):
    ranges = [
        ("a", "empty", 0, 3),
        ("b", "ends", 0, 6),
        ("a", "empty", 3, 6),
        ("c", "empty", 0, 6),
        ("d", "ends", 0, 6),
    ]
    with (
        Watchman() as backend,
        InProcess(tmp_path / "data", make_backend, backend=backend.url) as server,
        Tab(server) as tab,
    ):
        files = [
            tab.upload(shutil.copy(films[film], tmp_path / f"{name}.mp4"), selection={"start": start, "end": end})
            for name, film, start, end in ranges
        ]
        tab.act("scan", files=files, find="a red thing")
        program.until(lambda: tab.exported()[-1]["scan"]["state"] != "running")
        found = tab.exported()[-1]["scan"]
    assert [(one["file"], round(one["start"])) for one in found["matches"]] == [("b.mp4", 10), ("d.mp4", 22)]
    starts = [one["start"] for one in found["windows"]]
    assert starts == sorted(starts) and found["duration"] == 24
    assert [one["file"] for one in found["files"]] == ["a.mp4", "b.mp4", "c.mp4", "d.mp4"]


def test_a_clip_is_of_the_right_file_though_a_stored_scan_lists_one_twice():
    starts = {"a": 0, "b": 6, "c": 12, "d": 18}
    stored = [Recording(name, starts[name], starts[name] + 6, index) for index, name in enumerate("abacd")]
    writer = ClipWriter(None, stored, None, None, pad=0)
    assert [(one.file, start, end) for one, start, end in writer._pieces(5, 11)] == [("a", 5, 6), ("b", 0, 5)]
    assert [(one.file, start, end) for one, start, end in writer._pieces(9, 11)] == [("b", 3, 5)]
