"""axe-core finds nothing serious in our own markup, and a conversation can be had by keyboard alone."""

from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.support import pdfs

AXE = Path(__file__).parents[3] / "node_modules/axe-core/axe.min.js"
OURS = ["#titles", "#account", "#status", "#scroller", "#box", "#tools", "#plan"]
CHECK = """async (include) => (await axe.run({ include })).violations
    .filter(({ impact }) => ["serious", "critical"].includes(impact))
    .flatMap(({ id, nodes }) => nodes.map(({ html, failureSummary }) => `${id}: ${html} ${failureSummary}`))"""

pytestmark = pytest.mark.slow


@pytest.mark.skipif(not AXE.exists(), reason="`make test-all` installs axe-core")
@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_axe_finds_nothing_serious(serve, person, files, tmp_path, scheme):
    me = person(serve(speech="off", media_dir=[files["clip"].parent]).url, color_scheme=scheme)
    me.page.evaluate(AXE.read_text())
    found = []

    def check():
        me.page.wait_for_timeout(500)  # for colours that fade in
        found.extend(me.page.evaluate(CHECK, OURS))
        me.page.keyboard.press("Escape")

    check()
    me.ask("What?", files["clip"], files["photo"], pdfs.pdf(tmp_path / "book.pdf", 2))
    me.button("Details").click()
    me.button("Scan this video").click()
    check()
    me.button("Scan this video").click()
    me.button("Start the scan").click()
    expect(me.page.locator(".scan")).to_have_attribute("data-state", "finished")
    me.attach(files["clip"], pdfs.pdf(tmp_path / "other.pdf", 2))
    me.set_range("1", "2")
    check()
    for name in ("Actions for What?", "Crop or save", "Server files", "Queue and usage"):
        me.button(name).first.click()
        check()
    assert not found, "\n".join(set(found))


def test_a_conversation_by_keyboard_alone(serve, person, files):
    me = person(serve().url)
    keyboard = me.page.keyboard

    def press(name, key="Tab"):
        for _ in range(40):
            if me.page.evaluate("document.activeElement.ariaLabel ?? document.activeElement.title") == name:
                return keyboard.press("Enter")
            keyboard.press(key)
        raise AssertionError(f"{name} cannot be reached")

    expect(me.box).to_be_focused()
    keyboard.type("slowly")
    with me.page.expect_file_chooser() as chooser:
        press("Add files")
    chooser.value.set_files(files["photo"])
    press("Send")
    expect(me.live).to_contain_text("and on")
    expect(me.button("Stop")).to_be_focused()
    keyboard.press("Enter")
    assert "(photo.png)" in me.answer(1)
    press("Edit", "Shift+Tab")
    expect(me.box).to_be_focused()
    expect(me.box).to_have_value("slowly")
