"""What usage counts, and two servers that a browser reaches on one host."""

from concurrent.futures import ThreadPoolExecutor

import httpx

from tests.support.people import ANN, BOB, complete, sign_in, status
from tests.support.program import asking, until
from tests.support.scripted import InProcess, Script
from webapp.auth import usage


def test_usage_is_stored_while_an_answer_runs_and_counts_each_request_once(serve, script, admin):
    server = serve()

    def stored():
        return usage.totals(usage.rows(server.state.usage.database))[1]

    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(complete, server, None, "slowly")
        until(lambda: stored().completion_tokens)
        assert stored().requests == 1 and stored().seconds > 0
        script.finish.set()
    choices = server.http.post("/v1/chat/completions", json={"messages": [asking("Hi")], "n": 3})
    tokens = sum(one.json()["usage"]["completion_tokens"] for one in (slow.result(), choices))
    until(lambda: stored().completion_tokens == tokens)
    assert stored().requests == 2
    assert "Total" in server.http.post("/page/activity").json()["usage"]
    assert admin("usage").stdout.splitlines()[-1].split()[:3] == ["Total", "(everyone)", "2"]


def test_two_servers_on_one_host_keep_their_own_sessions(serve, tmp_path):
    one = serve(auth=[":".join(ANN)])
    with InProcess(tmp_path / "other", Script(), auth=[":".join(BOB)]) as other, httpx.Client(trust_env=False) as jar:

        def statuses(**how):
            return [jar.get(f"{server.url}/v1/models", **how).status_code for server in (one, other)]

        jar.post(f"{one.url}/page/sign-in", data={"name": ANN[0], "password": ANN[1]})
        assert statuses(auth=BOB) == [200, 200], "a password still counts beside another server's session"
        jar.post(f"{other.url}/page/sign-in", data={"name": BOB[0], "password": BOB[1]})
        assert statuses() == [200, 200]
        jar.post(f"{other.url}/page/sign-out")
        assert statuses(auth=BOB) == [200, 401]


def test_the_cookie_of_earlier_releases_still_signs_in_and_out(serve):
    server = serve(auth=[":".join(ANN)])
    released = {"cookie": "shardchat_session=" + sign_in(server, *ANN)["cookie"].partition("=")[2]}
    assert [status(server, **released), status(server, ANN, cookie="shardchat_session=out")] == [200, 401]
    server.http.post("/page/sign-out", headers=released)
    server.http.cookies.clear()
    assert status(server, **released) == 401
