"""What a tab is sent: the list of conversations, their search, only what has changed, and which notes are folded."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.tab import Tab
from webapp.store.conversation import Entry

OWNER = "browser:" + "a" * 32


def store(server, number, *texts):
    with server.state.saved.history.change(OWNER, f"{number:032x}", is_new=True) as stored:
        for at, text in enumerate(texts):
            stored.add(Entry(parent=stored.head, role="assistant" if at % 2 else "user", text=text))
    return stored.id


def listed(tab, **wanted):
    return re.findall(r'aria-current="\w+">(.*?)</button>', tab.post("look", titles=wanted).json()["titles"]["html"])


def test_the_list_is_short_is_searched_by_its_texts_and_is_sent_only_when_it_changes(serve):
    server = serve()
    for number in range(60):
        store(server, number, f"Chat {number}", "Die STRASSE ist 空的, 100% <b>" if number == 3 else "Nothing")
    with Tab(server) as tab, Tab(server, "b") as stranger:
        assert (len(listed(tab)), listed(tab)[0], len(listed(tab, pages=2))) == (50, "Chat 59", 60)
        for words in ("straße", "空的", "chat 100% <b>"):
            assert (listed(tab, search=words), listed(stranger, search=words)) == (["Chat 3"], [])
        assert listed(tab, search="assistant") == listed(tab, search="_") == [], "it is not the JSON that is searched"
        had = {"version": tab.look()["titles"]["version"]}
        assert "titles" not in tab.post("look", titles=had).json()
        store(server, 60, "Another")
        assert "Another" in tab.post("look", titles=had).json()["titles"]["html"]


def test_a_long_conversation_sends_only_its_end_again(serve):
    server = serve()
    with Tab(server, conversation=store(server, 1, *(f"Message {number}" for number in range(40)))) as tab:
        before = tab.look()
        tab.ask("More")
        after = tab.post("look", prefix=before["prefix"]).json()
        assert before["entries"][: after["first"]] + after["entries"] == tab.look()["entries"]
        assert len(after["entries"]) == 4
        assert tab.post("look", prefix=before["prefix"] | {"digest": "another"}).json()["first"] == 0


@pytest.mark.slow
def test_conversations_have_dates_and_are_found_by_their_answers(serve, person):
    me = person(serve().url)
    for text in ("Apples", "Pears"):
        me.button("New chat").click()
        expect(me.answers).to_have_count(0)
        me.ask(text)
    rows = me.page.locator("#titles li")
    expect(rows.locator("time")).to_have_text([re.compile(r"\w+ \d+, \d{4}")] * 2)
    me.page.get_by_label("Search conversations").fill("said apples")
    expect(rows.locator("button:not(.menu)")).to_have_text(["Apples"])
