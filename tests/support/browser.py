"""The page, as a person uses it in Chromium."""

import os
import shutil

from playwright.sync_api import expect

from tests.support.program import until

# In ms. It catches hangs, not slowness: one wait may span two starts of the worker on a busy machine.
PATIENCE = int(os.environ.get("BROWSER_PATIENCE", 180_000))
expect.set_options(timeout=PATIENCE)
FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
FLAGS += ["--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"]
FLAGS += ["--disable-gpu"]  # else it draws through an emulated one, which is slower


def launch(playwright):
    """The system's Chromium if there is one, and else Playwright's own."""
    found = (shutil.which(name) for name in ("chromium", "chromium-browser", "google-chrome"))
    return playwright.chromium.launch(
        executable_path=os.environ.get("CHROMIUM") or next(filter(None, found), None), args=FLAGS
    )


def new_profile(browser, **options):
    return browser.new_context(**{"viewport": {"width": 1440, "height": 900}, "locale": "en-US", **options})


class Person:
    """One tab."""

    def __init__(self, context, url):
        self.context = context
        self.page = page = self.context.new_page()
        page.set_default_timeout(PATIENCE)
        self.requests, self.errors = [], []
        page.on("request", lambda request: self.requests.append(request.url))
        self.ended = []
        for ending in ("requestfinished", "requestfailed"):
            page.on(ending, lambda request: self.ended.append(request.url))
        page.on("pageerror", lambda error: self.errors.append(error.stack or str(error)))
        page.on("dialog", lambda dialog: dialog.accept())
        self.box = page.locator("#box textarea")
        self.questions = page.locator("#transcript .entry.user")
        self.live = page.locator("#live .answer")
        self.alert = page.get_by_role("alert")
        self.thumbnails = page.locator("#box .attachments > li")
        self.chips = page.locator(".chip:not(.reading) > button:first-child")
        self.answers = page.locator("#transcript .entry.assistant")
        if url:
            self.visit(url)

    def visit(self, url):
        self.page.goto(url)
        expect(self.page.locator("[data-conversation]")).to_be_attached()

    def wait_for_gradio(self):
        """Returns once Gradio has had no request open for a second. It reloads a page whose request is cut off."""

        def count(urls):
            return sum("/gradio_api/queue/" in url for url in urls)

        def is_quiet():
            ended = count(self.ended)
            self.page.wait_for_timeout(1000)  # Playwright reports requests only during its own calls
            return count(self.requests) == ended

        until(is_quiet, PATIENCE / 1000)

    def other_tab(self, url=None):
        return Person(self.context, url or self.page.url)

    def check(self):
        """No page may have failed, or reached outside."""
        assert not self.errors, self.errors
        assert not [url for url in self.requests if not url.startswith(("http://127.0.0.1:", "data:", "blob:"))]

    def set_range(self, start, end):
        if not self.page.get_by_label("From", exact=True).is_visible():
            self.button("Time range").click()
        self.type_over(self.page.get_by_label("From", exact=True), start)
        self.type_over(self.page.get_by_label("To", exact=True), end)

    def type_over(self, field, text):
        """Key by key, and wherever the focus then is, so that a field which loses it is found out."""
        field.click()
        self.page.keyboard.press("ControlOrMeta+a")
        self.page.keyboard.press("Backspace")
        self.page.keyboard.type(text)

    def from_menu(self, name):
        """Chooses an action for the conversation on show."""
        self.page.locator("#titles li:has([aria-current=true]) .menu").click()
        self.page.get_by_role("menuitem", name=name).click()

    def rename(self, title):
        self.from_menu("Rename")
        self.page.keyboard.type(title)
        self.page.keyboard.press("Enter")

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def attach(self, *paths):
        before = self.thumbnails.count()
        self.page.set_input_files("#box input[type=file]", list(map(str, paths)))
        expect(self.thumbnails).to_have_count(before + len(paths))

    def send(self, text, *paths):
        if paths:
            self.attach(*paths)
        self.type_over(self.box, text) if len(text) < 60 and "\n" not in text else self.box.fill(text)
        self.box.press("Enter")

    def ask(self, text, *paths):
        count = self.answers.count()
        self.send(text, *paths)
        return self.answer(count + 1)

    def answer(self, count):
        """The text of the last answer, once there are so many and it is finished."""
        expect(self.answers).to_have_count(count)
        expect(self.answers.last.locator("[data-event=retry]")).to_be_visible()
        return self.answers.last.locator(".actions > [data-copy]").first.get_attribute("data-copy")

    def choose(self, label, option):
        self.page.get_by_label(label, exact=True).click()
        self.page.get_by_role("option", name=option, exact=True).click()

    def fill(self, label, text):
        """For a field whose tab or fold has just been opened.

        Gradio writes its first value there once more, just before it is first drawn. Only a script can type so early.
        A click waits until the field is drawn.
        """
        field = self.page.get_by_label(label)
        field.click()
        field.fill(str(text))

    def type_in(self, label, text):
        field = self.page.get_by_label(label).first
        field.fill(str(text))
        field.press("Enter")

    def set_generation(self, label, value):
        self.page.get_by_role("tab", name="Generation").click()
        self.fill(label, value)
