"""Attachments before they are sent, and a conversation as a report, in Chromium."""

import html
import re
import shutil

import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.support import clips
from tests.support.tab import Tab, picked

HOSTILE = '<img src="http://127.0.0.1:9/x"> ![x](http://127.0.0.1:9/y) </style><script>document.title=1</script>'


@pytest.mark.slow
def test_only_the_owners_pictures_and_videos_have_previews(serve, files, tmp_path):
    (media := tmp_path / "media").mkdir()
    clip, secret = shutil.copy(files["clip"], media / "8点20.mp4"), media / "secret.txt"
    secret.write_text("secret")
    server = serve(media_dir=[media])
    with Tab(server) as tab, Tab(server, browser="b") as stranger:
        [path] = tab.http.post("/gradio_api/upload", files={"files": ("a.png", files["photo"].read_bytes())}).json()
        box = [{"path": path, "name": "a.png"}, *picked(clip, secret, files["clip"])]
        photo, video, text, outside = tab.post("box", files=box).json()["files"]
        assert "112×84" in photo["html"] and "▶ 0:06" in video["html"] and "08:20:00" in video["html"]
        assert "cannot be used" in text["problem"] and "--media-dir" in outside["problem"]
        picture = html.unescape(re.search('src="(.*?)"', video["html"])[1])
        assert tab.http.get(picture).headers["content-type"] == "image/jpeg"
        assert "not one of your uploads" in stranger.post("box", files=box[:1]).json()["files"][0]["problem"]


@pytest.mark.slow
def test_previews_a_marked_range_and_the_report(serve, person, files, tmp_path):
    (media := tmp_path / "media").mkdir()
    first, second = (clips.clip(media / name, 6, (320, 180)) for name in ("20261225_082000.mp4", "8点20分06秒 <b>.ts"))
    page = Image.open(files["wide"])
    page.save(paper := tmp_path / "paper.pdf", save_all=True, append_images=[page])
    server = serve(media_dir=[media])
    me = person(server.url)
    page, names = me.page, me.page.locator(".preview .name")

    me.attach(second, files["photo"], paper, files["other"])
    expect(names).to_have_count(4)
    me.button("Remove file").last.click()
    me.button("Server files").click()
    page.get_by_label(first.name).check()
    me.button("Attach").click()
    for place in (2, 1, 0):
        me.button(f"Move {first.name} earlier").click()
        expect(names.nth(place)).to_have_text(first.name)
    expect(page.locator(".preview .length")).to_have_text(["▶ 0:06", "▶ 0:06", "112×84", "2 pages"])
    page.wait_for_function("() => [...document.querySelectorAll('.preview img')].every((one) => one.naturalWidth)")

    for path, button, field, seconds in ((first, "From here", "start", 4), (second, "To here", "end", 2)):
        me.button(f"Open {path.name}").click()
        expect(page.locator("#viewer h2")).to_contain_text(path.name)
        page.locator("#viewer [name=position]").fill(str(seconds))
        me.button(button).click()
        expect(page.locator(f"#viewer [name={field}]")).to_have_value(f"0:0{seconds}")
        me.button("Ask about this range").click()
        expect(page.locator("#viewer")).to_be_hidden()
    expect(me.chips).to_have_text(["0:04 – 0:06", "0:00 – 0:02"])
    me.button("08:20:00").click()
    expect(page.locator("#clock-dialog")).to_contain_text("from the file's name")
    page.locator("#clock-dialog input").fill("9:00")
    page.locator("#clock-dialog .main").click()
    expect(page.locator(".preview small")).to_have_text(["09:00:00", "09:00:06", "", ""])

    assert me.ask(HOSTILE).endswith(f"({first.name}) ({second.name}) (photo.png) (paper.pdf)")
    frames = me.answers.first.locator(".strip button")
    expect(frames.first).to_have_text("0:04.0 09:00:04")
    expect(frames.last).to_have_text("0:02.0 09:00:08")

    me.button("Scan this video").first.click()
    me.button("Start the scan").click()
    expect(page.locator(".scan h4")).to_have_text("Finished")
    expect(page.locator(".segments li").first).to_contain_text("09:00:00")
    page.locator(".scan [data-correct]").click()
    page.locator("#clock-dialog input").fill("10:30")
    page.locator("#clock-dialog .main").click()
    expect(page.locator(".segments li").first).to_contain_text("10:30:00")

    with page.expect_download() as download:
        me.from_menu("Export as a report")
    download.value.save_as(saved := tmp_path / "report.html")
    report, requests = me.context.new_page(), []
    report.on("request", lambda request: requests.append(request.url))
    report.goto(saved.as_uri())
    assert [url for url in requests if not url.startswith("data:")] == [saved.as_uri()]
    assert "default-src 'none'" in saved.read_text() and not re.search("<script|<b>.ts", saved.read_text())
    expect(report.locator(".said").first).to_have_text(HOSTILE)
    expect(report.locator(".frames figure")).to_have_count(frames.count())
    expect(report.locator(".pages figure")).to_have_count(me.answers.first.locator("[data-page]").count())
    expect(report.locator(".segments tr").first).to_contain_text("10:30:00")
    assert report.evaluate("[...document.images].every((one) => one.naturalWidth)")

    stranger = person(page.url)
    expect(stranger.page.get_by_role("heading", name="This conversation is private")).to_be_visible()
    stranger.button("New chat").click()
    expect(stranger.page.get_by_role("heading", name="What shall we look at?")).to_be_visible()
