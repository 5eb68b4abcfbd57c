"""A server that watches cameras: who sees them, and what a person does with them in the page."""

import time

import pytest
from playwright.sync_api import expect

from tests.support.program import Server, until
from tests.support.streams import MEDIAMTX, PASSWORD, Relay
from tests.support.watchman import Watchman

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not MEDIAMTX, reason="mediamtx is not installed")]


def test_an_event_is_seen_played_and_asked_about_by_those_who_may(tmp_path, person):
    with Relay(tmp_path) as relay, Watchman() as model:
        gate, porch = relay.camera("gate"), relay.camera("porch")
        sources = ", ".join(f'"{name}={relay.url(name)}"' for name in ("gate", "porch"))
        (tmp_path / "cameras.toml").write_text(f'watch = [{sources}]\nfind = ["a red square"]\nbuffer = 10')
        flags = ["--backend", model.url, "--config", tmp_path / "cameras.toml"]
        with Server(tmp_path, *flags) as server:
            me = person(server.url)
            me.button("Cameras").click()
            dialog = me.page.locator("#cameras")
            expect(dialog).to_contain_text("Nothing has happened yet.")
            expect(dialog.locator(".tiles img").first).to_have_js_property("naturalWidth", 320)
            time.sleep(3)
            gate.show()
            porch.close()
            event = dialog.locator(".segments li", has_text="Something red <b>--> passes.")
            expect(event.locator("img")).to_have_js_property("naturalWidth", 320)
            expect(dialog.locator(".tiles li").last).to_contain_text("Offline")
            expect(dialog.locator(".lane .match").first).not_to_have_attribute("d", "")
            until(lambda: min(float(path.stem[5:]) for path in tmp_path.rglob("gate_*.mkv")) > gate.shown_until)
            event.locator(".play").click()
            expect(me.page.locator("#viewer")).to_be_visible()
            me.page.locator("#viewer").get_by_label("Close").click()
            event.locator(".ask").click()
            expect(me.thumbnails).to_have_count(1)
            me.ask("What came?")
            assert "Something red" in me.answer(1)

            stranger = {"x-forwarded-for": "203.0.113.7"}
            assert server.http.post("/page/cameras", headers=stranger).json()["cameras"] == []
            for headers, status in ((stranger, 404), ({}, 200)):
                assert server.http.get("/page/cameras/picture?camera=gate", headers=headers).status_code == status
                part = server.http.post("/page/cameras/part", json={"camera": "gate"}, headers=headers)
                assert part.status_code == status
            assert PASSWORD[:4] not in server.log + me.page.content() + server.http.post("/page/cameras").text
