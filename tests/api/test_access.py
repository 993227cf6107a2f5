"""Who may call what, and what is refused for its size or its rate."""

import json
import re
import socket
from contextlib import closing
from urllib.parse import urlsplit

import pytest
from structlog.testing import capture_logs

from support import eventually
from tacl import Client
from tacl.actions import tokens
from tacl.actions.context import Caller, Context
from tacl.actions.operations import OPERATIONS, PREFIX, ROLES
from tacl.bus import Bus
from tacl.config import load
from tacl_daemon.web import Site, access, api, replies, server
from tacl_daemon.web.app import application
from tacl_daemon.web.backend import Backend

# All other routes must refuse a caller without a token.
PUBLIC = {"/healthz", "/readyz", "/logout", "/page.css", "/page.js", "/icon.svg", "/charts.css"}


@pytest.fixture
def standby(served, monkeypatch):
    """A scheduler's address with no scheduler behind it, reached by a name, and with limits of its own."""
    monkeypatch.setattr(server, "STOP_S", 60)
    with closing(Site(hosts=("tacl.example.org",), backend=Backend(lambda: served.config, Bus(served.url)))) as site:
        site.role = "standby"
        site.open("127.0.0.1:0")
        yield site


def path_of(template, model="ours"):
    return re.sub(r"\{\w+(:\w+)?\}", "1", re.sub(r"\{model(:\w+)?\}", model, template))


def test_every_route_refuses_a_missing_wrong_revoked_or_expired_token(served, standby, monkeypatch):
    monkeypatch.setattr(access, "WRONG_TOKENS_PER_S", 10**6)
    monkeypatch.setattr(access, "TRUSTED_S", 0)
    revoked, expired = served.token("revoked", "operator"), served.token("expired", "operator", lifetime_s=-1)
    assert served.ask("GET", f"{PREFIX}/scheduler", revoked, url=standby.url).status == 200
    tokens.revoke(served.config, "revoked")
    real = served.tokens["operator"]
    altered = real[:-1] + ("1" if real[-1] == "0" else "0")
    stored_hash = tokens.read(served.config, "operator").sha256
    routes = [
        (method, path_of(route.path))
        for route in application(standby).routes
        for method in route.methods - {"OPTIONS"}
        if route.path not in PUBLIC
    ]
    assert len(routes) > len(OPERATIONS) + 5
    for method, path in routes:
        for token in (None, altered, revoked, expired, stored_hash):
            assert served.ask(method, path, token, url=standby.url).status == 401, (method, path, token)
    # The API needs its token on loopback too.
    assert served.ask("GET", f"{PREFIX}/status").status == 401 and served.ask("GET", "/").status == 200
    assert served.ask("GET", "/", **{"X-Forwarded-For": "192.0.2.1"}).status == 401


def test_every_operation_refuses_a_lower_role_and_another_team(served, standby):
    for operation in OPERATIONS:

        def status(token, model="ours", operation=operation):
            # The argument is wrong, so a call that is let through does nothing.
            path = f"{PREFIX}{path_of(operation.path, model)}?unknown=1"
            return served.ask(operation.method, path, token, url=standby.url).status

        lowest = ROLES.index(operation.role)
        assert [status(role) for role in ROLES] == [403] * lowest + [400] * (len(ROLES) - lowest), operation
        assert operation.method == "GET" or lowest > 0
        if "{model}" in operation.path:
            assert {status("growth", model) for model in ("theirs", "nobodys", "none")} == {403}, operation
        is_for_teams = "{model}" in operation.path or operation.filters_by_team
        assert status("growth") == (400 if is_for_teams and operation.role != "operator" else 403), operation


def test_a_team_neither_sees_nor_touches_the_models_of_another(served):
    def ask(method, path, body=None):
        return served.ask(method, PREFIX + path, "growth", body)

    ended = served.train("theirs", params={"error": "private"}).request
    own = Client(url=served.page_url, token=served.tokens["growth"])
    assert own.wait(own.submit("ours"), 90).status == "published"
    served.client.pause("theirs")
    waiting, keyed = served.client.submit("theirs"), served.client.submit("theirs", key="k")
    eventually(lambda: any(each.model == "theirs" for each in served.client.status().updates))
    for path in ("/status", "/history", "/report", "/history?trouble=true", "/explain?name=ours"):
        assert (found := ask("GET", path)).status == 200 and "theirs" not in found.text and waiting not in found.text
    assert [each["cause"] for each in ask("GET", "/history").json] == ["submit by growth"]
    for path in ("/status?models=theirs", "/history?models=ours&models=theirs", "/report?models=theirs"):
        assert ask("GET", path).status == 403
    assert ask("GET", f"/wait?request={keyed}").status == ask("POST", "/resume", {"models": ["theirs"]}).status == 403
    assert ask("GET", f"/wait?request={ended}").status == 404
    for name in ("theirs", ended, waiting, waiting[:6], keyed):
        for found in (
            ask("GET", f"/explain?name={name}"),
            ask("GET", f"/models/ours/logs?update={name}"),
            ask("GET", f"/models/ours/logs/changed?update={name}"),
            ask("POST", "/retry", {"name": name}),
            ask("POST", "/cancel", {"names": [name]}),
        ):
            assert found.status == 404 and "nobodys" not in found.text and "private" not in found.text
        own.cancel(name)
    served.client.resume("theirs")
    assert served.client.wait(waiting, 90).status == served.client.wait(keyed, 90).status == "published"


def test_a_token_is_shown_once_stored_as_a_hash_and_recorded_by_its_name(served, tacl):
    def token(*words):
        return tacl("token", *words, "--config", served.path)

    secret = token("create", "Release-Bot", "--role", "Maintainer", "--team", "risk", "--expires", "1d")[1].strip()
    assert (
        "already" in token("create", "release-bot")[2]
        and "teams are: growth, risk" in token("create", "x", "--team", "y")[2]
    )
    assert "takes no team" in token("create", "x", "--team", "risk", "--role", "operator")[2]
    assert token("create", "../x")[0] == token("create", "x", "--role", "boss")[0] == token("revoke", "x")[0] == 1
    assert ("Release-Bot", "risk") in [(each["name"], each["team"]) for each in json.loads(token("list", "--json")[1])]
    served.train("theirs"), served.train("theirs")
    with capture_logs() as said:
        assert served.ask("POST", f"{PREFIX}/models/theirs/rollback", secret).json["change"]["by"] == "Release-Bot"
    assert "by Release-Bot" in tacl("versions", "theirs", "--config", served.path)[1]
    stored = "".join(file.read_text() for file in served.path.parent.glob("models/_tacl/tokens/*"))
    assert secret[-48:] not in stored + str(said) + token("list")[1]
    assert token("revoke", "Release-Bot")[0] == 0
    eventually(lambda: served.ask("GET", f"{PREFIX}/scheduler", secret).status == 401)


@pytest.mark.parametrize(
    ("body", "status", "said"),
    [
        ('{"params": ' + '{"a": ' * 100_000 + "1" + "}" * 100_001, 400, "nested"),
        ('{"params": ' + '{"a": ' * 100 + "1" + "}" * 101, 400, "nested"),
        ('{"params": {"a": 1' + "0" * 30 + "}}", 400, ""),
        ('{"wait_s": 3601}', 400, "3600"),
        ('{"command": "rm -r ."}', 400, "unknown field `command`"),
        (b"\xff\xfe", 400, "malformed"),
    ],
    ids=range(6),
)
def test_a_wrong_body_is_refused_with_its_cause(served, body, status, said):
    found = served.ask("POST", f"{PREFIX}/models/ours/submit", "submitter", body)
    assert found.status == status and said in found.json["error"]


@pytest.mark.parametrize(
    ("start", "status"),
    [
        ("Content-Length: 1000001\r\n\r\n", 413),
        ("Transfer-Encoding: chunked\r\n\r\nffffff\r\n" + " " * 1_000_001, 413),
        ("Content-Length: 10\r\n\r\n{", 408),
    ],
    ids=["declared", "chunked", "slow"],
)
def test_a_large_or_slow_body_is_refused_before_its_end(served, monkeypatch, start, status):
    monkeypatch.setattr(replies, "BODY_S", 0.05 if status == 408 else 60)
    head = f"POST {PREFIX}/cancel HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {served.tokens['submitter']}\r\n"
    with socket.create_connection(("127.0.0.1", urlsplit(served.page_url).port), timeout=60) as connection:
        connection.sendall((head + start).encode())
        assert connection.recv(12) == f"HTTP/1.1 {status}".encode()


def test_a_token_over_its_rate_and_an_address_that_guesses_are_refused_and_others_go_on(served, standby, monkeypatch):
    for name, value in {"CALLS_PER_S": 1 / 400, "WRONG_TOKENS_PER_S": 1 / 400, "BURST_S": 1000}.items():
        monkeypatch.setattr(access, name, value)
    monkeypatch.setattr(access, "LONGEST_DEBT_S", 10**6)

    def answers(token, times):
        return [served.ask("GET", f"{PREFIX}/scheduler", token, url=standby.url) for _ in range(times)]

    assert [each.status for each in answers("viewer", 4)] == [200, 200, 200, 429]
    assert int(answers("viewer", 1)[0].headers["retry-after"]) > 0 and answers("operator", 1)[0].status == 200
    monkeypatch.setattr(access, "BODY_BYTES_PER_S", 1)
    assert served.ask("POST", f"{PREFIX}/cancel", "submitter", " " * 2000, url=standby.url).status == 400
    assert answers("submitter", 1)[0].status == 429
    assert [each.status for each in answers("tacl_operator_" + "0" * 48, 4)] == [401, 401, 401, 429]
    assert answers("operator", 1)[0].status == 200


def test_waits_hold_no_thread_and_end_when_their_client_or_the_server_goes(served, standby, monkeypatch):
    def wait(wait_s):
        return served.ask("GET", f"{PREFIX}/wait?request={request}&wait_s={wait_s}", "viewer", url=standby.url)

    monkeypatch.setattr(api, "MOST_WAITS", most := 3 * api.ACTING_THREADS)
    monkeypatch.setattr(access, "CALLS_PER_S", 10**6)
    monkeypatch.setattr(access, "CPU_SHARE", 10**6)
    sleepers, sleep = set(), api.Api._sleep
    monkeypatch.setattr(api.Api, "_sleep", lambda *args: sleepers.add(args[-1].client.port) or sleep(*args))
    served.client.pause("nobodys")
    request, address = served.client.submit("nobodys"), ("127.0.0.1", urlsplit(standby.url).port)
    head = f"GET {PREFIX}/wait?request={request}&wait_s=600 HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer "
    assert wait(0).json["state"] == "open"
    waiting = [socket.create_connection(address, timeout=60) for _ in range(most)]
    for each in waiting:
        each.sendall(f"{head}{served.tokens['viewer']}\r\n\r\n".encode())
    eventually(lambda: len(sleepers) == most)
    assert wait(0.001).status == 429 and wait(0).json["state"] == "open"
    waiting.pop().close()
    eventually(lambda: wait(0.001).status == 200)
    standby.close()
    for each in waiting:
        with each:
            assert each.recv(12) == b"HTTP/1.1 503"


def test_a_login_opens_the_page_and_nothing_else_until_its_token_is_revoked(served, standby, monkeypatch):
    def ask(method, path, body=None, **headers):
        return served.ask(method, path, body=body, url=standby.url, **headers)

    monkeypatch.setattr(access, "TRUSTED_S", 0)
    form = f"token={served.token('reader', 'operator')}"
    for foreign in ({"Origin": "http://other.example.org"}, {"Origin": "null"}, {"Sec-Fetch-Site": "same-site"}):
        assert ask("POST", "/login", form, **foreign).status == ask("POST", "/logout", **foreign).status == 403
    assert ask("POST", "/login", form, Host="rebound.example.org").status == 421
    assert ask("POST", "/login", f"token={served.tokens['growth']}").status == 403
    assert served.ask("GET", "/metrics", "growth", url=standby.url).status == 403
    assert ask("POST", "/login", f"{form}&target=//other.example.org").headers["location"] == "./"
    done = ask("POST", "/login", f"{form}&target=/workers?q=%0d%0a", Origin="https://tacl.example.org")
    assert done.headers["location"] == "./workers?q=%0D%0A"
    cookie, *attributes = done.headers["set-cookie"].split("; ")
    assert {"HttpOnly", "SameSite=Lax", "Secure"} < set(attributes) and form[-48:] not in cookie
    assert ask("GET", "/", Cookie=cookie).status == ask("GET", "/metrics", Cookie=cookie).status == 200
    assert ask("POST", f"{PREFIX}/resync", Cookie=cookie).status == 401
    assert ask("GET", "/", Cookie=cookie.replace("reader:", "reader:9")).status == 401
    tokens.revoke(served.config, "reader")
    assert ask("GET", "/", Cookie=cookie).status == 401


def test_prometheus_goes_on_while_the_store_is_away_and_the_api_does_not(served, standby, monkeypatch):
    monkeypatch.setattr(access, "TRUSTED_S", 0)
    assert served.ask("GET", "/metrics", "viewer", url=standby.url).status == 200
    folder = served.path.parent / "models/_tacl/tokens"
    away = folder.rename(folder.with_name("away"))
    try:
        assert served.ask("GET", "/metrics", "viewer", url=standby.url).status == 200
        assert served.ask("GET", f"{PREFIX}/status", "viewer", url=standby.url).status == 401
    finally:
        away.rename(folder)


def test_a_team_sees_the_mistakes_of_its_own_files_only(tmp_path):
    (tmp_path / "tacl.toml").write_text('include = ["ours.toml", "theirs.toml"]')
    (tmp_path / "ours.toml").write_text('models.a = { team = "growth" }\nmodels.b = { team = "growth", mine = 1 }')
    (tmp_path / "theirs.toml").write_text('models.c = { team = "risk", private = 1 }')
    config = load(tmp_path / "tacl.toml")
    context = Context(config, caller=Caller("ada", team="growth"))
    shown = " ".join(map(context.without_other_teams, config.mistakes))
    assert "private" in " ".join(config.mistakes) and "mine" in shown and "private" not in shown
