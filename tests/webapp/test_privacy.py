"""What one person has asked is not shown to another, and is gone once it is deleted."""

import contextlib
import json
import re
import sqlite3
import tarfile
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect

from models.conversation import Cue, Sender
from models.errors import UserError
from models.process import SmallModel
from models.serving.manager import make_backend
from models.speech.pieces import Piece
from models.utils.cache import Cache
from tests.support import clips
from tests.support.clips import hiss, with_sound
from tests.support.harness import running, user
from tests.support.people import ANN, BOB, complete, sign_in, status, titles
from tests.support.program import asking, part, refused, until
from tests.support.released import DATA, as_then
from tests.support.scripted import InProcess
from tests.support.tab import Tab, Watcher, found, picked, state
from tests.support.watchman import Watchman
from webapp.auth import passwords
from webapp.chat.chats import Chats
from webapp.store import journal
from webapp.store.conversation import Entry

RELEASED = DATA / "format2"
WORDS = b"The combination is swordfish"


def holds(folder, text):
    return any(text in path.read_bytes() for path in folder.rglob("*") if path.is_file())


@pytest.fixture
def accounts(admin):
    for name, password in (ANN, BOB):
        admin("users", "add", name, password=password)


@pytest.fixture
def heard(monkeypatch):
    """The pieces of sound that Whisper would have been given."""
    jobs = []
    monkeypatch.setattr(
        SmallModel, "call", lambda *call, **_: jobs.append(call) or Piece(0, 24, [Cue(0, 1, WORDS.decode())])
    )
    return jobs


def test_the_engines_caches_are_each_users_own_and_are_forgotten(checkpoint, files):
    with running(checkpoint("qwen2-2"), gpus="cpu") as model:

        def reuse(name, scope="", **more):
            request = {"sender": Sender(name, name, scope=scope), **more}
            number = model.submit(user(files["photo"], "What is it?"), tokens=1, request=request)
            cached = model.result(number).cached_tokens
            return bool(cached), not any(n == number and getattr(e, "stage", "") == "encode" for n, e in model.log)

        cold, warm = (False, False), (True, True)
        assert [reuse("ann", "chat"), reuse("bob"), reuse("bob", cache_salt="eve")] == [cold] * 3
        assert [reuse("ann", "chat"), reuse("bob")] == [warm] * 2
        model.engine.forget({"chat"})
        assert [reuse("ann"), reuse("bob")] == [cold, warm]
        model.engine.forget({"bob"})
        assert [reuse("ann"), reuse("bob")] == [warm, cold]


def test_a_server_with_a_cache_gets_a_salt_for_each_user(accounts, tmp_path):
    with Watchman() as other:
        other.card |= {"owned_by": "vllm"}
        with InProcess(tmp_path / "data", make_backend, backend=other.url) as server:
            for who in (ANN, BOB, ANN):
                complete(server, who, "Hi")
    ann, bob, again = (body["cache_salt"] for body in other.bodies)
    assert ann == again != bob


@pytest.mark.parametrize("how", ["delete", "undo", "purge", "expire"])
@pytest.mark.slow
def test_a_transcript_is_its_users_own_and_goes_with_its_conversation(serve, accounts, admin, heard, tmp_path, how):
    server, video = serve(), with_sound(tmp_path / "talk.mp4", hiss(3))
    with Tab(server) as ann, Tab(server, "b") as bob:
        ann.http.auth, bob.http.auth = ANN, BOB
        for tab in (ann, bob, ann):
            tab.ask("What is said?", files=[tab.upload(video)])
        assert len(heard) == 2
        bob.act("delete")
        assert holds(server.data / "cache", WORDS)
        if how == "purge":
            body = {"messages": [asking("And here?", part(with_sound(tmp_path / "b.mp4", hiss(2)), "video"))]}
            assert server.http.post("/v1/chat/completions", json=body, auth=ANN).json()["transcript"]
            admin("users", "remove", "ann", "--purge")
        elif how == "expire":
            assert Chats(server.state).expire(time.time()) == 1
        else:
            for _ in range(1 + (how == "undo")):
                ann.act(how, target=ann.look()["head"])
    assert not holds(server.data, WORDS)


def test_the_cache_drops_late_entries_loose_files_and_a_damaged_database(tmp_path):
    (loose := tmp_path / f"{'a' * 64}.json").write_bytes(WORDS)
    (tmp_path / "cache.db").write_bytes(b"junk" * 999)
    late = (cache := Cache(tmp_path)).of("ann", "chat")
    assert late.get("key") is None
    cache.forget({"chat"})
    late.put("value", "key")
    assert late.get("key") is None and not loose.exists()
    cache.of("ann", "chat").put("value", "key")
    assert [Cache(tmp_path).of(name).get("key") for name in ("ann", "bob")] == ["value", None]


DAMAGE = {
    "junk": lambda data: b"junk" * 999,
    "cut off": lambda data: data[:5000],
    "zeros after the first page": lambda data: data[:4096].ljust(len(data), b"\0"),
    "an unknown format": lambda data: data[:47] + b"\x09" + data[48:],
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("store", ["cache.db", "index/cache.db"])
def test_only_the_damaged_store_starts_again(tmp_path, store, damage):
    with contextlib.closing(Cache(tmp_path)) as cache:
        cache.of("ann").put("long" * 20_000, "key")
        cache.of("ann").put_bytes(b"vector" * 20_000, "key")
    (tmp_path / store).write_bytes(DAMAGE[damage]((tmp_path / store).read_bytes()))
    ann = Cache(tmp_path).of("ann")
    assert [ann.get("key") is None, ann.get_bytes("key") is None] == [store == "cache.db", store != "cache.db"]
    assert len(ann.notes) == 1 == len(list(tmp_path.rglob("*.val"))) and ann.cache.forget({"ann"})


def test_without_its_accounts_the_server_does_not_open(serve, accounts, admin):
    server = serve()
    (server.data / "people.db").unlink()
    complete(server, ANN, "Hi")  # whose usage would make the file anew
    server.close()
    assert not (server.data / "people.db").exists()
    with pytest.raises(UserError, match=r"people\.db is missing.*`users open`"):
        serve()
    admin("users", "open")
    assert status(serve()) == 200


def test_the_data_of_the_last_release_opens_whole_but_not_without_its_accounts(serve, admin, tmp_path):
    expected = json.loads((RELEASED / "exports.json").read_text())
    with tarfile.open(RELEASED / "backup.tar.gz") as tar:
        tar.extractall(tmp_path / "data", [one for one in tar if one.name != "people.db"], filter="data")
        assert "people.db is missing" in admin("serve", "--port", 0, how=refused)
        tar.extract("people.db", tmp_path / "data", filter="data")
    server = serve()
    assert status(server, expected["key"]) == 200
    assert "from browsers: 1" in admin("users", "claim", "ann").stderr
    for conversation, exported in expected["conversations"].items():
        with Tab(server, conversation=conversation) as tab:
            tab.http.auth = ("ann", "secret")
            assert as_then(tab.exported(), exported["messages"]) == exported["messages"]
            links = re.findall(r'"(/files/\w+/[\w.]+)"', "".join(tab.look()["entries"]))
            assert {tab.http.get(link).status_code for link in links} == {200}
            assert tab.ask("And now?")["text"].startswith("You said: And now?")
    assert [
        server.http.post("/page/activity", auth=who).status_code for who in (("ann", "secret"), ("bob", "other"))
    ] == [200, 403]


def test_only_the_first_person_is_an_operator_on_loopback(serve, admin):
    def operators(server, *people):
        return [who[0] for who in people if server.http.post("/page/activity", auth=who).status_code == 200]

    with serve(auth=[":".join(ANN), ":".join(BOB)]) as server:
        assert operators(server, ANN, BOB) == ["ann"]
    assert "bob is the operator" in admin("users", "add", "bob", password=BOB[1]).stderr
    assert "operator" not in admin("users", "add", "ann", password=ANN[1]).stderr
    assert operators(server := serve(), ANN, BOB) == ["bob"]
    assert "--operator" in admin("users", "remove", "bob").stderr and operators(server, ANN) == []
    admin("users", "remove", "ann")
    admin("users", "add", "eve", password="x")
    assert operators(server, ("eve", "x")) == ["eve"]


def test_a_revoked_key_ends_its_request_and_no_other(serve, accounts, admin, script):
    server, key = serve(), admin("keys", "add", "ann").stdout.strip()
    with ThreadPoolExecutor(2) as pool:
        by_key = pool.submit(complete, server, None, "silently", headers={"authorization": f"Bearer {key}"})
        by_password = pool.submit(complete, server, ANN, "silently")
        until(lambda: len(script.requests) == 2)
        admin("keys", "revoke", "ann")
        assert "revoked" in by_key.result().text and not by_password.done()
        admin("users", "passwd", "ann", password="new")
        assert "password has been changed" in by_password.result().text


def test_wrong_keys_are_slowed_while_right_ones_are_served(serve, accounts, admin, monkeypatch):
    server, hashed, verify = serve(api_key=["flag"]), [], passwords.HASHER.verify
    monkeypatch.setattr(type(passwords.HASHER), "verify", lambda _, *given: hashed.append(1) or verify(*given))
    key, other = (admin("keys", "add", name).stdout.strip() for name in ("ann", "bob"))
    for wrong in (key[:-4], "guess"):
        with ThreadPoolExecutor(20) as pool:
            flood = [pool.submit(status, server, f"{wrong}{number:04}") for number in range(40)]
            assert [status(server, other), status(server, "flag")] == [200, 200]
            monkeypatch.setattr(passwords, "LONGEST_PAUSE", 0.3)
        assert {one.result() for one in flood} == {401, 429}
    assert len(hashed) < 20 and status(server, key) == 200


def test_only_media_is_served_from_a_media_folder_and_no_browser_keeps_it(serve, tmp_path):
    (folder := tmp_path / "media").mkdir()
    video = clips.clip(folder / "a.mp4")
    for name in ("notes.txt", "notes.mp4"):
        (folder / name).write_bytes(WORDS)
    with Tab(serve(media_dir=[folder])) as tab:
        served = [tab.http.get("/page/draft/original", params=file) for file in picked(*sorted(folder.iterdir()))]
        assert [one.status_code for one in served] == [200, 400, 400]
        tab.ask("What?", files=picked(video))
        [address] = re.findall(r'<video [^>]*src="([^"]+)"', tab.look()["entries"][0])
        assert {one.headers["cache-control"] for one in (served[0], tab.http.get(address))} == {"no-store"}
        video.write_bytes(WORDS)
        assert not any(WORDS in tab.http.get(address + task).content for task in ("", "/original"))


def test_signing_out_needs_no_password(serve, accounts, admin):
    session = sign_in(server := serve(), *ANN)
    admin("users", "passwd", "ann", password="new")
    assert server.http.post("/page/sign-out", headers=session).status_code == 200
    assert "<form" in server.http.get("/", headers={"accept": "text/html"}).text


def test_users_add_tells_of_the_browsers_conversations_and_claim_brings_them(serve, admin, files):
    with Tab(server := serve()) as tab:
        tab.ask("Mine", files=[tab.upload(files["photo"])])
        assert "sees: 1. `shardchat users claim ann`" in admin("users", "add", "ann", password=ANN[1]).stderr
        assert "no account" in admin("users", "claim", "eve", how=refused) and "Mine" not in titles(server, ANN)
        admin("users", "claim", "ann")
        tab.http.auth = ANN
        assert tab.ask("Again")["text"] == "You said: Again (photo.png)"
    assert sqlite3.connect(server.data / "shardchat.db").execute("SELECT count(*) FROM conversations").fetchone() == (
        1,
    )


def test_an_answer_and_a_scan_go_on_through_a_claim_and_are_the_accounts_alone(
    serve, admin, script, files, monkeypatch
):
    server, watcher = serve(), Watcher(monkeypatch)
    with Tab(server) as chat, Tab(server) as scanning:
        chat.act("send", text="slowly", files=[chat.upload(files["photo"])])
        scan = scanning.act("scan", files=[scanning.upload(files["clip"])])["answer"]
        admin("users", "add", "ann", password=ANN[1])
        admin("users", "claim", "ann")
        chat.http.auth = scanning.http.auth = ANN
        assert "writing" in chat.look() and found(scanning, scan)["running"]
        assert "being written" in chat.post("act", kind="send", text="Too soon").text
        script.finish.set()
        watcher.allow()
        until(lambda: "writing" not in chat.look() and state(scanning) == "finished")
        assert chat.exported()[1]["text"].startswith("You said: slowly") and found(scanning, scan)["windows"]
        [link, *_] = re.findall(r'"(/files/\w+/[\w.]+)"', "".join(chat.look()["entries"]))
        assert chat.http.get(link).status_code == 200
        admin("users", "remove", "ann")
        admin("users", "open")
        chat.http.auth = None
        until(lambda: chat.http.get(link).status_code == 404)
    admin("users", "remove", "ann", "--purge")
    assert not list((server.data / "files").glob("*/*"))


def test_an_answer_that_is_recovered_late_hides_no_later_turn(serve):
    with Tab(server := serve()) as tab:
        tab.ask("One")
        tab.ask("Two")
        [(conversation, owner)] = server.state.saved.history.owners().items()
        first = server.state.saved.history.load(owner, conversation).entries[0]
        lost = Entry(parent=first.id, role="assistant", text="Lost")
        journal.Journal(server.state.folder_of(owner, conversation), lost).close(is_stored=False)
        journal.recover(server.state.saved)
        assert tab.exported()[-1]["text"] == "You said: Two"
        tab.act("show", target=lost.id)
        assert tab.exported()[-1]["text"] == "Lost"


@pytest.mark.parametrize("how", ["discard", "delete"])
def test_a_picture_that_was_undone_goes_once_it_has_left_the_box(serve, files, how):
    with Tab(server := serve()) as tab:
        tab.ask("Hello")
        tab.ask("Look", files=[tab.upload(files["photo"]), tab.upload(files["other"])])
        removed, kept = (
            {"path": one["path"], "name": "a.png"} for one in tab.act("undo", target=tab.look()["head"])["files"]
        )
        with Tab(server, "b") as stranger:
            stranger.act("discard", files=[kept])
        tab.act(how, files=[removed if how == "discard" else kept])
    assert [str(path) for path in (server.data / "uploads").glob("*/*")] == [kept["path"]]


@pytest.mark.slow
def test_removing_a_file_from_the_box_deletes_its_upload(serve, person, files):
    me = person((server := serve()).url)
    me.ask("Look", files["photo"])
    me.button("Undo").click()
    me.page.locator("#box .preview").wait_for()
    me.attach(files["other"])

    def kept():  # a prefetch has copies of its own
        with contextlib.suppress(FileNotFoundError):
            return len({path.read_bytes() for path in (server.data / "uploads").glob("*/*")})

    for left in (2, 1):
        until(lambda left=left: kept() == left)
        expect(me.page.locator("#box .preview")).to_have_count(left)
        me.button("Remove file").first.click()
    until(lambda: kept() == 0)


@pytest.mark.slow
def test_localhost_leads_to_the_same_history_and_brings_its_own(serve, person):
    server = serve()
    with Tab(server) as earlier:
        earlier.ask("Under localhost")
    one, other = person(server.url), person(server.url)
    one.ask("Under the address")
    one.context.add_cookies([{"name": "shardchat_browser", "value": "a" * 32, "url": "http://localhost"}])
    for visitor in (one, other):
        visitor.visit(server.url.replace("127.0.0.1", "localhost"))
        visitor.requests.clear()
        assert visitor.page.url.rstrip("/") == server.url
    expect(one.page.locator("#titles .title")).to_contain_text(["Under the address", "Under localhost"])
    expect(other.page.locator("#titles .title")).to_have_count(0)


@pytest.mark.slow
def test_after_signing_out_no_tab_has_anything_of_the_person(serve, accounts, person):
    one = person((server := serve()).url, http_credentials={"username": BOB[0], "password": BOB[1]})
    one.set_generation("System prompt", "A private prompt")
    one.ask("A secret")
    second, away = one.other_tab(), one.other_tab()
    for tab in (second, away):
        tab.box.fill("A draft")
    away.page.goto(f"{server.url}/health")
    one.button("Sign out").click()
    expect(second.page.get_by_label("User name")).to_be_visible()
    assert "A draft" not in second.page.evaluate("JSON.stringify(sessionStorage)")
    one.page.get_by_label("User name").fill(ANN[0])
    one.page.get_by_label("Password").fill(ANN[1])
    one.button("Sign in").click()
    expect(one.page.get_by_text("Signed in as ann")).to_be_visible()
    away.page.go_back()
    for tab in (one, away):
        expect(tab.page.get_by_text("Signed in as ann")).to_be_visible()
        tab.page.get_by_role("tab", name="Generation").click()
        expect(tab.page.get_by_label("System prompt")).to_be_enabled()
        expect(tab.page.get_by_label("System prompt")).to_have_value("")
        assert "A secret" not in tab.page.content() and tab.box.input_value() == ""
    one.requests[:] = [url.replace("//signed-out@", "//") for url in one.requests]
