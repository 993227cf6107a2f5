"""Commands and the client, through the API of a real scheduler and with no tacl.toml."""

import json
import socket

import pytest

from tacl import Client
from tacl.actions.operations import OPERATIONS, PREFIX
from tacl.core.provenance import LegNote, Provenance, Recipe
from tacl.errors import Denied, Lost, NotFound, TaclError, Unreachable
from tacl.store.records import Version
from tacl_ops.simulator.folder import read_scenario


@pytest.fixture(autouse=True)
def _only_a_url(served, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TACL_URL", served.page_url)
    monkeypatch.setenv("TACL_TOKEN", served.tokens["operator"])


def test_one_call_submits_and_waits(served):
    answer = served.ask("POST", "/api/v1/models/theirs/submit", "submitter", {"wait_s": 90, "key": "a/b c"}).json
    assert (answer["request"], answer["state"], answer["outcome"]["version"]) == ("theirs:a/b c", "succeeded", 1)
    assert served.ask("GET", "/api/v1/wait?request=theirs:a/b+c", "viewer").json == answer
    failed = served.ask("POST", "/api/v1/models/theirs/submit", "submitter", {"wait_s": 90, "params": {"error": "x"}})
    assert failed.json["state"] == "failed"


def test_commands_print_the_same_through_the_api_as_directly(served, tacl, tmp_path):
    for _ in range(2):
        assert "published" in tacl("submit", "ours", "--wait")[1]
    update = json.loads(tacl("history", "ours", "--json")[1])[-1]["id"]
    (tmp_path / "log").write_text("epoch 1\n")
    served.store.model("ours").save_log(update, "attempt", tmp_path / "log")
    assert 'version 1 of "ours" is live' in tacl("rollback", "ours")[1]
    assert tacl("exclude", "fed", "a.csv")[0] == 0 and "operator" in tacl("exclude", "fed")[1]
    assert "published" in tacl("submit", "ours-too", "--from-scratch", "--wait")[1]
    for words in (
        "history --json",
        "history ours -n 1",
        "workers --json",
        "versions ours",
        "versions ours --json",
        "held ours --files",
        "held ours --drop all",
        "logs ours",
        "exclude fed",
        "exclude fed bad.csv",
        "show ours 2 --json",
        f"logs ours {update[:6]} --follow",
        "pause ours-too",
        "resume ours-too",
        "drain simulated-* --wait",
        "drain simulated-* --undo",
        "cancel ours",
        "resync ours",
        "promote ours 1",
        "reject ours 1",
        "retry ours",
        "explain nothing",
        "report --since 2025",
    ):
        assert tacl(*words.split()) == tacl(*words.split(), "--config", served.path), words
    assert tacl("report", "ours")[1].splitlines()[1:] == tacl("report", "ours", "-c", served.path)[1].splitlines()[1:]
    assert "Published as version 2" in tacl("explain", "ours")[1] and "v1" in tacl("status", "ours")[1]
    assert tacl("export", "scenario")[0] == 0 and len(read_scenario(tmp_path / "scenario").workers) == 2


def test_no_answer_has_a_trainers_command(served):
    leg = LegNote(recipe=Recipe(id="a.b", command="python private.py"), workers=("w",), hardware="h")
    made = Version(version=1, parent=None, folder="outputs/u/a", update="u", provenance=Provenance(legs=(leg,)))
    served.store.model("nobodys").commit(None, made)
    reads = [PREFIX + each.path.format(model="nobodys") for each in OPERATIONS if each.method == "GET"]
    answers = "".join(served.ask("GET", path, "operator").text for path in reads)
    assert '"a.b"' in answers and "private.py" not in answers


def test_the_client_acts_and_raises_as_it_does_directly(served, monkeypatch, tmp_path):
    (tmp_path / "token").write_text(f"\ufeff{served.tokens['growth']}\r\n")
    monkeypatch.delenv("TACL_TOKEN")
    with pytest.raises(Denied, match="TACL_TOKEN"):
        Client().status()
    monkeypatch.setenv("TACL_TOKEN_FILE", str(tmp_path / "token"))
    with Client() as client:
        client.pause("ours-too")
        request = client.submit("ours-too", within="1h")
        with pytest.raises(TimeoutError):
            client.wait(request, 0.05)
        client.cancel(request)
        assert client.wait(request, 90).reason == "cancelled by growth"
        client.resume("ours-too")
        client.report("ours-too", {"auc": 0.5}, version=1)
        assert client.has_scheduler() and list(client.status().models) == ["ours", "ours-too"]
        with pytest.raises(Lost):
            client.wait("never", 0)
        with pytest.raises(Denied):
            client.drain("simulated-0")
    with pytest.raises(NotFound):
        Client(token=served.tokens["operator"]).submit("no/such")
    with pytest.raises(TaclError, match="no password"):
        Client(url="http://user:secret@127.0.0.1")
    with pytest.raises(Unreachable), socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
        unused.close()
        Client(url=f"http://127.0.0.1:{port}").status()
