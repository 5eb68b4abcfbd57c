"""Random runs of all that a person can do to a draft. The model gets what the chips said, and the strip shows that."""

import random
import re
from collections import Counter

import pytest
from playwright.sync_api import expect

from tests.support import clips, pdfs

STEPS = 36
SECONDS, PAGES = 6, 14
READ_THE_BOX = """() => [
  ...[...document.querySelectorAll('#box .preview:not(.omitted)')].map((one) => [
    one.querySelector('.name').textContent,
    ...[...one.querySelectorAll('.chip > button:first-child')].map((chip) => chip.textContent),
    `(${one.querySelector('[name=pages]')?.value ?? ''})`,
  ].join(' ')),
  ...[...document.querySelectorAll('#box :is(.typed, .named) > :first-child')].map((one) => one.textContent),
  document.querySelector('#box .also')?.title ?? '',
].join(' ')"""


def said(text):
    """Reads what a chip says of each file, as its name, its range, its frame and its pages."""
    found = Counter()
    for name, rest in re.findall(r"(\w+\.(?:mp4|pdf|png))(.*?)(?=\w+\.(?:mp4|pdf|png)|$)", text):
        span = re.search(r"0:0(\d) – 0:0(\d)", rest)
        frame = re.search(r"frame at 0:0(\d)", rest)
        pages = re.search(r"\((\d+)\)", rest)
        span = span and (int(span[1]), int(span[2]))
        found[name, None if span == (0, SECONDS) else span, frame and int(frame[1]), pages[1] if pages else ""] += 1
    return found


def given(request):
    found = Counter()
    for file in request.attachments:
        chosen = file.selection
        span = (int(chosen.start or 0), int(chosen.end or SECONDS))
        if not chosen.omitted:
            frame = None if chosen.time is None else int(chosen.time)
            found[file.name, None if span == (0, SECONDS) else span, frame, chosen.pages] += 1
    return found


class Run:
    def __init__(self, me, script, paths, seed):
        self.me, self.page, self.script, self.paths = me, me.page, script, paths
        self.random = random.Random(seed)
        self.last = None  # what the model got for the last answer on show

    def settle(self):
        expect(self.page.locator("#box[aria-busy=true], .uploads li, .preview .unread")).to_have_count(0)

    def pick(self, selector):
        found = self.page.locator(selector)
        return found.nth(self.random.randrange(found.count())) if found.count() else None

    def click(self, selector):
        if button := self.pick(selector):
            button.click()
        return button

    def span(self):
        start = self.random.randrange(1, SECONDS - 1)
        return start, self.random.randrange(start + 1, SECONDS)

    def attach(self):
        if self.me.thumbnails.count() < 2:
            self.me.attach(self.random.choice(self.paths))

    def remove(self):
        self.click("#box [data-preview=remove], #box [data-chip=remove], #box [data-tool=clearRange]")

    def type_range(self):
        self.me.set_range(*(f"0:0{time}" for time in self.span()))

    def type_pages(self):
        if field := self.pick("#box [name=pages]:visible"):
            self.me.type_over(field, "")
            typed = str(self.random.randrange(10, PAGES))
            self.page.keyboard.type(typed, delay=400)  # the server answers between the keys
            expect(self.page.locator("#box [name=pages]:focus")).to_have_value(typed)

    def viewer(self):
        if self.me.thumbnails.count() > 2 or not self.click(".files [data-tool=lookCloser]"):
            return
        expect(self.page.locator("#viewer h2")).to_contain_text(".mp4")
        start, end = self.span()
        if self.random.random() < 0.5:
            self.page.locator("#viewer [name=position]").fill(str(start))
            self.page.locator("#viewer [data-do=askFrame]:visible").click()
        else:
            self.me.type_over(self.page.get_by_label("Start of the range"), str(start))
            self.me.type_over(self.page.get_by_label("End of the range"), str(end))
            self.me.button("Ask about this range").click()
        expect(self.page.locator("#viewer")).to_be_hidden()

    def edit(self):
        if self.click("[data-event=edit]"):
            expect(self.page.locator("#editing")).to_be_visible()
            self.page.wait_for_timeout(300)

    def undo(self):
        count = self.me.questions.count()
        if count and not self.me.button("Previous version").count():
            self.me.button("Undo").click()
            expect(self.me.questions).to_have_count(count - 1)
            self.page.wait_for_timeout(300)

    def reload(self):
        before = said(self.page.evaluate(READ_THE_BOX))
        self.me.visit(self.page.url)
        self.settle()
        assert said(self.page.evaluate(READ_THE_BOX)) == before

    def answered(self, action):
        count = len(self.script.requests)
        last = self.page.locator("[data-event=retry]")
        before = last.count() and last.get_attribute("data-value")
        action()
        expect(self.page.locator(f"[data-event=retry]:not([data-value='{before}'])")).to_be_visible()
        assert len(self.script.requests) == count + 1
        self.check_strip(got := given(self.script.requests[-1]))
        return got

    def send(self):
        self.me.type_over(self.me.box, self.random.choice(["What?", "What?", "And on page 2?", "And at 0:05?"]))
        self.settle()
        if self.page.locator("#box .unusable").count():
            self.remove()
            return
        promised = said(self.page.evaluate(READ_THE_BOX))
        got = self.answered(lambda: self.me.box.press("Enter"))
        assert got == promised or not promised, "with no chip, a question is about the conversation as it stands"
        self.last = got

    def retry(self):
        if self.last and self.me.button("Retry").count():
            assert self.answered(self.me.button("Retry").click) == self.last

    def check_strip(self, got):
        seen = self.me.answers.last.locator(".seen")
        strips = seen.locator(".saw").evaluate_all(
            """(all) => all.map((one) => [one.firstChild.textContent.split(' ')[0],
                [...one.querySelectorAll('[data-play], [data-page]')]
                  .map((cell) => Number(cell.dataset.time ?? cell.dataset.page))])"""
        )
        pictures = seen.locator(".pictures a").evaluate_all("(all) => all.map((one) => [one.title, one.dataset.at])")
        shown = Counter(name for name, _ in strips + pictures)
        assert shown == Counter(name for name, *_ in got.elements())
        for name, span, frame, pages in got:
            if frame is not None:
                assert any(one == name and int(float(at)) == frame for one, at in pictures if at)
            elif pages:
                assert [name, [int(pages)]] in strips
            elif span:
                assert any(one == name and span[0] <= cells[0] <= cells[-1] <= span[1] for one, cells in strips)

    def go(self):
        steps = ["attach", "send", "send", "viewer", "type_range", "type_pages", "remove", "retry", "edit", "undo"]
        for step in ["attach", "send", *self.random.choices([*steps, "reload"], k=STEPS)]:
            print(step, self.page.evaluate(READ_THE_BOX))
            if step == "undo":
                self.last = None
            getattr(self, step)()
            self.settle()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_the_model_gets_what_the_chips_said_and_the_strip_shows_that(
    serve, script, person, tmp_path, seed, monkeypatch
):
    monkeypatch.setattr("tests.support.scripted.CONTEXT", 400_000)
    paths = [clips.clip(tmp_path / f"{name}.mp4", SECONDS, (width, 32)) for name, width in (("a", 32), ("b", 48))]
    paths += [pdfs.pdf(tmp_path / "book.pdf", PAGES), clips.photo(tmp_path / "photo.png", seed=1)]
    Run(person(serve(speech="off", max_attachments=64, max_frames=8).url), script, paths, seed).go()
