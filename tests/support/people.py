"""Two users, and what they ask of a server over HTTP."""

from tests.support.program import asking

ANN, BOB = ("ann", "pass:wörd"), ("bob", "other one")


def status(server, credential=None, **headers):
    if isinstance(credential, str):
        credential, headers = None, {"authorization": f"Bearer {credential}"}
    return server.http.get("/v1/models", auth=credential, headers=headers).status_code


def complete(server, who, text, **how):
    return server.http.post("/v1/chat/completions", json={"messages": [asking(text)]}, auth=who, **how)


def sign_in(server, name, password):
    """The header with the session's cookie."""
    response = server.http.post("/page/sign-in", data={"name": name, "password": password})
    server.http.cookies.clear()
    assert response.status_code == 303 and "HttpOnly" in response.headers["set-cookie"]
    return {"cookie": response.headers["set-cookie"].partition(";")[0]}


def titles(server, who):
    return server.http.post("/page/look", json={}, auth=who).json()["titles"]["html"]
