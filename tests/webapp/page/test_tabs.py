"""Several tabs, several people, and a server that restarts, in Chromium."""

import json
import re

import pytest
from gradio import media
from playwright.sync_api import expect

from tests.support.checkpoints import full_size_qwen
from tests.support.program import EXACT, Server, asking, part, until

HIDE = """() => {
    Object.defineProperty(document, 'hidden', {value: true});
    document.dispatchEvent(new Event('visibilitychange'));
}"""


def same(text):
    """HTML turns every kind of line end into one, and cannot carry a NUL."""
    return re.sub(r"[\r\n\0\ufffd]", "", text)


@pytest.mark.slow
def test_a_video_conversation_with_the_real_engine(served, person, files):
    me = person(served.url)
    answer = me.ask("描述一下视频内容", files["clip"])
    assert same(answer) == same(served.text(asking("描述一下视频内容", part(files["clip"], "video")), max_tokens=16))
    frames = me.page.locator(".strip button")
    expect(frames).to_have_count(12)
    frames.nth(8).click()
    me.page.wait_for_function(
        "() => { const v = document.querySelector('.files video'); return v.played.length && v.played.start(0) > 4 }"
    )
    me.ask("And then?")
    expect(me.answers.last.locator(".about")).to_contain_text(
        re.compile(r"first token [\d.]+ s · [\d.]+ tokens/s · \d{2,} of")
    )
    expect(me.page.get_by_label("GPU 7", exact=True)).to_be_checked()
    expect(me.page.get_by_label("GPU 0", exact=True)).not_to_be_checked()


@pytest.mark.slow
def test_two_tabs_share_a_conversation_through_a_restart_and_the_closing_of_one(serve, script, person, files):
    server = serve()
    one = person(server.url)
    one.ask("First")
    other = one.other_tab()
    expect(other.answers).to_have_count(1)
    with other.page.expect_response("**/page/look"):
        other.page.evaluate(HIDE)
    other.attach(files["photo"])
    one.ask("Second")
    other.button("Undo").click()
    expect(other.alert).to_contain_text("changed in another tab")
    expect(other.answers).to_have_count(2)

    for tab in (one, other):
        expect(tab.page.locator("#more")).to_contain_text("Compare with")
        tab.wait_for_gradio()
    server.close()
    expect(one.page.locator("#status")).to_contain_text("cannot be reached")
    one.send("Not lost")
    expect(one.alert).to_contain_text("cannot be reached")
    expect(one.box).to_have_value("Not lost")
    serve(port=server.port)
    other.send("slowly")
    expect(one.live).to_contain_text("You said: slowly (photo.png) and on")
    other.page.close()
    one.rename("Renamed meanwhile")
    expect(one.page.locator("#titles .title")).to_have_text(["Renamed meanwhile"])
    script.finish.set()
    one.answer(3)
    expect(one.answers.last).not_to_contain_text("Stopped")
    one.attach(files["other"])
    one.visit(one.page.url)
    expect(one.thumbnails).to_have_count(1)
    expect(one.questions.locator(".said")).to_have_text(["First", "Second", "slowly"])
    expect(one.box).to_have_value("Not lost")
    assert not [url for url in one.requests if "heartbeat" in url], "a tab holds no connection"


@pytest.mark.slow
def test_ten_tabs_watch_one_answer_and_any_can_stop_it(serve, person):
    me = person(serve().url)
    me.send("slowly")
    expect(me.live).to_contain_text("and on")
    tabs = [me.other_tab() for _ in range(9)]
    for tab in tabs:
        expect(tab.live).to_contain_text("and on")
    tabs[-1].button("Stop").click()
    assert len({tab.answer(1) for tab in [me, *tabs]}) == 1


@pytest.mark.slow
def test_on_a_phone_under_a_root_path_with_nothing_stored_leaving_cancels(serve, person):
    server = serve(no_history=True, root_path="/chat")
    me = person(f"{server.url}/chat/", viewport={"width": 390, "height": 780}, is_mobile=True, color_scheme="dark")
    me.attach(media.get_image("cheetah1.jpg"))
    me.button("Send").click()
    me.answer(1)
    me.page.wait_for_function("() => document.querySelector('.files img').naturalWidth")
    strays = {url for url in me.requests if url.startswith("http") and not url.startswith(f"{server.url}/chat/")}
    assert not {url for url in strays if not url.endswith("manifest.json")}  # Gradio names that one absolutely
    expect(me.box).to_be_in_viewport()
    assert me.page.evaluate("document.documentElement.scrollWidth") <= 390
    me.send("slowly")
    expect(me.live).to_contain_text("and on")
    me.button("Settings").click()
    expect(me.button("Apply")).to_be_in_viewport()
    me.page.goto("about:blank")
    until(lambda: server.metric("shardchat_requests_total", outcome="cancelled") == 1)
    until(lambda: not server.state.unsaved.history.owners() and not server.state.unsaved.attachments.conversations())


@pytest.mark.slow
def test_the_chinese_page_and_another_persons_link(serve, person, files):
    server = serve()
    me = person(server.url, locale="zh-CN")
    expect(me.button("新对话")).to_be_visible()
    me.ask("描述一下视频内容", files["clip"])
    expect(me.answers.last).to_contain_text("模型看到的画面")
    expect(me.answers.last).to_contain_text("从“clip.mp4”中采样了 12 帧")
    expect(me.page.locator("#plan")).to_contain_text("视觉特征")
    me.send("fail The model was unloaded.")
    expect(me.alert).to_contain_text("模型已卸载。")

    poster, conversation = me.questions.locator("video").get_attribute("poster"), me.page.url.partition("?c=")[2]
    assert me.context.request.get(server.url + poster).status == 200
    server.http.get("/")  # which gives this client a browser's cookie of its own
    seen = server.http.post("/page/look", json={"conversation": conversation}).json()
    assert (
        server.http.get(poster).status_code == 404
        and seen["conversation"] == ""
        and "<li>" not in seen["titles"]["html"]
    )


@pytest.mark.slow
def test_a_change_of_placement_then_a_crash_and_a_restart(checkpoint, rig, person, files, tmp_path):
    cards = rig("3x24GiB")
    flags = ["--model", checkpoint("qwen2"), *EXACT, "--max-new-tokens", 16]
    with Server(tmp_path, *flags, env=cards.env) as server:
        me = person(server.url)
        answer, plan = me.ask("What happens?", files["clip"]), me.page.locator("#plan")
        expect(plan.locator(".card")).to_have_count(3)
        expect(plan).to_contain_text("in use")

        worker = server.worker()
        me.choose("Placement", "Manual map")
        me.page.locator("#map textarea").fill('{"visual": 0}')
        expect(plan).to_contain_text("leaves out")
        me.button("Apply").click()
        expect(me.page.locator("#outcome")).to_contain_text("The previous model is still in use")
        me.choose("Placement", "Balanced")
        me.page.get_by_label("GPU 0", exact=True).uncheck()
        expect(plan.locator(".card b")).to_have_text(["GPU 1", "GPU 2"])
        assert server.worker() == worker, "a preview loads nothing"
        me.button("Apply").click()
        step = me.page.wait_for_function("() => document.querySelector('#outcome progress')?.ariaLabel")
        assert "100%" not in step.json_value(), "that is where the last load ended"
        expect(me.page.locator("#outcome")).to_have_text("Applied.")
        me.page.get_by_text("Export the command line").click()
        expect(me.page.locator("#more pre").first).to_contain_text("--gpus 1,2")
        with me.page.expect_download() as saved:
            me.button("Download the map").click()
        assert set(json.loads(saved.value.path().read_text()).values()) == {1, 2}

        me.type_in("Model", full_size_qwen(tmp_path / "no-weights", "2B"))  # it plans, but cannot load
        expect(plan).to_contain_text("32,768 tokens")
        me.button("Apply").click()
        expect(me.page.locator("#outcome")).to_contain_text("The previous model is still in use")
        me.button("Retry").click()
        expect(me.answers.last).to_contain_text(re.compile(r"· 0 of \d+ tokens reused"))
        until(lambda: server.log.count("request outcome") == 2)
        assert me.answer(1) == answer

        me.rename("Stripes")
        expect(me.page.locator("#titles .title")).to_have_text(["Stripes"])
        me.set_generation("Longest answer", 3000)
        me.button("Edit").click()
        expect(me.box).to_have_value("What happens?")
        me.send("Tell me everything.")
        expect(me.page.locator("#live .answer")).to_contain_text(re.compile(r"\S"))
        address = me.page.url
        server.process.kill()
        me.page.goto("about:blank")

    with Server(tmp_path, *flags, env=cards.env, port=server.port) as server:
        me.visit(address)
        expect(me.questions.locator(".said")).to_have_text(["Tell me everything."])
        expect(me.questions.locator(".versions")).to_have_text("‹ 2/2 ›")
        me.set_generation("Longest answer", 16)
        expect(me.page.locator("#plan .card b")).to_have_text(["GPU 1", "GPU 2"])
        me.button("Retry").click()
        me.answer(1)
        expect(me.answers.last.locator(".strip button")).to_have_count(12)
        me.from_menu("Delete")
        expect(me.page.locator("#titles .title")).to_have_count(0)
        assert not [path for path in (server.data / "files").rglob("*") if path.is_file()]
        me.page.goto("about:blank")
        me.errors.clear()  # the page lost its server on purpose
