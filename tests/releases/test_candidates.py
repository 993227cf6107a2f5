"""Candidates wait for a decision. The trainer's model lists the rows that it and its parents were given."""

import json
import random
import threading
from contextlib import suppress

import pytest
from typer.testing import CliRunner

from learning import Project, table
from support import eventually
from tacl.actions import candidates
from tacl.errors import TaclError
from tacl.serving import Follower
from tacl.store.history import History
from tacl.store.model import Damaged
from tacl.store.records import Abandoned
from tacl_ops.cli import build

APPROVE = "gate = { approve = true }"
METRIC = 'gate = { metric = "x", at_least = 1 }'
GOOD, BAD = {"metrics": {"x": 1}}, {"metrics": {"x": 0}}


@pytest.fixture
def project(tmp_path, real_redis):
    made = []

    def make(settings=APPROVE, **options):
        made.append(Project(tmp_path, real_redis.url, f"settle = 0\n{settings}", **options))
        return made[-1]

    yield make
    made[-1].close()


def learn(own, *names, **result):
    """One update for each name, as the watcher asks for it. Returns the rows of the last."""
    for name in names:
        own.write(f"{name}.csv", table(name))
        rows = own.learn(**result)
    return rows


def promote(own, version):
    return candidates.promote(own.config, "m", version, by="ada", bus=own.bus)


def reject(own, version):
    return candidates.reject(own.config, "m", version, by="bob", reason="worse", bus=own.bus)


def labels(own):
    return {each.label: each.state for each in candidates.candidates(own.config, "m")}


def outputs(own):
    own.releases.maintain("m", set())
    return sorted(file.read_text() for file in own.folder.glob("models/m/outputs/*/*/rows"))


def tacl(own, *arguments):
    done = CliRunner().invoke(build(arguments[0]), [*arguments, "--config", str(own.folder / "tacl.toml")])
    return str(done.exception) if done.exception else done.output


@pytest.mark.parametrize("train_on", ["new", "all"])
def test_the_first_update_waits_too_and_its_data_is_not_trained_on_again(project, train_on):
    own = project(train_on=train_on)
    own.write("a.csv", table("a"))
    answer, _ = own.run(*own.look())
    assert (answer.status, answer.version, own.store.live()) == ("candidate", 1, None)
    assert not (own.folder / "models/m/current").exists()
    assert (own.folder / "models/m/candidates/1/rows").read_text() == "a"
    own.wipe_redis()
    own.restart()
    assert own.look(3600) == []
    with Follower(own.config.store, "m", lambda folder: (folder / "rows").read_text()) as follower:
        with pytest.raises(TaclError, match="no version yet"):
            follower.get()
        assert promote(own, "v1").live == 1
        follower.refresh()
        assert follower.get() == (1, "a")
    assert (own.look(), own.store.last().change.by) == ([], "ada")


@pytest.mark.parametrize("order", [[1, 2, 3], [3], [2, 3]])
def test_later_data_makes_later_candidates_and_each_row_is_learnt_once(project, order):
    own = project()
    learn(own, "a")
    (own.data / "a.csv").unlink()  # A landing folder is emptied long before anyone approves.
    assert learn(own, "b", "c") == ["c"]
    for version in order:
        promote(own, version)
        assert own.live_rows() == ["a", "b", "c"][:version]
    assert (own.look(), labels(own), len(outputs(own))) == ([], {}, len(order))


def test_a_promotion_does_not_waste_the_update_under_way(project):
    own = project()
    learn(own, "a")
    own.write("b.csv", table("b"))
    own.train(update := own.pin().update)
    promote(own, 1)
    assert own.publish(update).status == "candidate"


@pytest.mark.parametrize("train_on", ["new", "all"])
def test_a_rejected_candidates_data_joins_the_next_update_and_fires_none(project, train_on):
    own = project(train_on=train_on)
    own.continues = train_on == "new"
    learn(own, "a")
    promote(own, 1)
    learn(own, "b")
    assert reject(own, 2).live == 1
    assert own.look(3600) == []
    learn(own, "c")
    promote(own, 3)
    assert (own.live_rows(), own.store.live().parent, outputs(own)) == (["a", "b", "c"], 1, ["a", "a b c"])
    with pytest.raises(TaclError, match="no candidate any more"):
        promote(own, 2)
    with pytest.raises(TaclError, match="never been live"):
        own.store.roll_back(2)


def test_a_rejection_takes_the_later_candidates_and_the_update_under_way_with_it(project):
    own = project()
    learn(own, "a", "b", "c")
    own.write("d.csv", table("d"))
    own.train(update := own.pin().update)
    done = reject(own, 2)
    assert (done.withdrawn, done.waiting, own.publish(update).status) == ((3,), (1,), "stale")
    own.ledger().decide("drop", None)
    assert own.learn() == ["c", "d"]
    promote(own, 4)
    assert own.live_rows() == ["a", "c", "d"]


def test_a_rejected_candidate_can_still_be_promoted(project):
    own = project('gate = { approve = true, metric = "x", at_least = 1 }')
    learn(own, "a", "b", **GOOD)
    reject(own, 1)
    assert learn(own, "c", **BAD) == ["a", "b", "c"]
    assert labels(own) == {"1": "rejected", "2": "rejected", "r4": "rejected"}
    assert promote(own, 2).overrode
    assert (own.live_rows(), own.look(), [hold.paths for hold in own.ledger().holds()]) == (
        ["a", "b"],
        [],
        [("c.csv",)],
    )
    assert learn(own, "d", **GOOD) == ["c", "d"]


@pytest.mark.parametrize(("label", "rest"), [("r4", []), ("r3", ["d"])])
def test_an_update_that_failed_the_gate_takes_no_number_until_it_is_promoted(project, label, rest):
    own = project(METRIC)
    learn(own, "a", **GOOD)
    learn(own, "b", "c", "d", **BAD)
    (own.data / "b.csv").rename(own.data / "z.csv")
    own.look()
    assert promote(own, label).version == 2
    assert (own.look(), own.store.last().state.rejections_in_a_row) == ([], len(rest))
    assert learn(own, "e", **GOOD) == [*rest, "e"]
    assert (own.live_rows(), own.store.live().version, len(outputs(own))) == (list("abcde"), 3, 3)


def test_only_the_latest_rejected_updates_keep_their_files(project):
    own = project(METRIC)
    learn(own, *"abcde", **BAD)
    assert (list(labels(own)), outputs(own)) == (["r3", "r4", "r5"], ["a b c", "a b c d", "a b c d e"])
    learn(own, "f", **GOOD)
    assert (labels(own), outputs(own), own.store.live().version) == ({}, ["a b c d e f"], 1)


@pytest.mark.parametrize(
    ("meanwhile", "why"),
    [
        (lambda own: own.write("a.csv", table("mended", "b")) or own.look(), "changed since"),
        (lambda own: own.ledger().decide("drop", None), "dropped since"),
    ],
)
def test_a_rejected_update_whose_data_was_mended_or_dropped_stays_rejected(project, meanwhile, why):
    own = project(METRIC)
    own.write("a.csv", table("wrong", "b"))
    own.learn(**BAD)
    meanwhile(own)
    with pytest.raises(TaclError, match=why):
        promote(own, "r1")


def test_a_rollback_goes_to_what_was_live_and_gives_up_the_waiting(project):
    own = project()
    learn(own, "a")
    promote(own, 1)
    learn(own, "b", "c")
    promote(own, 3)
    learn(own, "d")
    with pytest.raises(TaclError, match="tacl promote m 4"):
        own.store.roll_back(4)
    assert own.store.roll_back().state.live == 1
    assert (labels(own), [hold.paths for hold in own.ledger().holds()]) == ({}, [("b.csv", "c.csv")])
    assert own.learn() == ["d"]
    own.store.roll_back(3)
    assert own.learn() == ["d"]
    promote(own, 6)
    assert own.live_rows() == list("abcd")


def test_keep_bounds_the_candidates_and_spares_the_live_version(project):
    own = project(f"keep = 2\n{APPROVE}")
    learn(own, "a")
    promote(own, 1)
    learn(own, *"bcde")
    assert (list(labels(own)), outputs(own)) == (["4", "5"], ["a", "a b c d", "a b c d e"])
    reject(own, 4)
    assert own.learn() == list("bcde")
    promote(own, 6)
    assert (outputs(own), own.store.roll_back().state.live) == (["a", "a b c d e"], 1)


def test_links_that_a_restored_backup_has_left_remove_nothing(project):
    own = project()
    learn(own, "a")
    own.ledger().commit(Abandoned(folder="lost"))
    for label in ("r1", "r2", "9"):
        own.store.files.point(f"candidates/{label}", "../outputs/gone")
    assert (outputs(own), promote(own, 1).live) == (["a"], 1)


def test_a_damaged_candidate_is_not_promoted_and_can_be_rejected(project):
    own = project()
    learn(own, "a")
    (own.folder / "models/m/candidates/1/rows").write_text("x")
    with pytest.raises(Damaged):
        promote(own, 1)
    reject(own, 1)
    assert learn(own, "b") == ["a", "b"]


@pytest.mark.parametrize("first", [promote, reject, lambda own, _: own.store.roll_back()])
@pytest.mark.parametrize("second", [promote, reject])
def test_of_two_decisions_that_race_the_second_sees_the_first(project, monkeypatch, first, second):
    own = project()
    learn(own, "a", "b", "c")
    promote(own, 1)
    promote(own, 2)
    commit, raced = History.commit, threading.Event()

    def late_commit(*arguments, **options):
        if not raced.is_set():
            raced.set()
            first(own, 3)
        return commit(*arguments, **options)

    monkeypatch.setattr(History, "commit", late_commit)
    if (first, second) == (reject, promote):
        assert second(own, 3).overrode
    else:
        with pytest.raises(TaclError, match=r"already|any more"):
            second(own, 3)
        assert own.store.last().number == 6


def test_on_publish_runs_for_a_promotion_and_not_for_a_candidate(project):
    own = project(f"on_publish = 'echo $TACL_VERSION $TACL_EVENT >> said'\n{APPROVE}")
    learn(own, "a", "b", "c")
    promote(own, 2)
    own.releases.maintain("m", set())
    eventually(lambda: own.store.read("announced.json", int))
    assert (own.folder / "said").read_text() == "2 publish\n"


def test_the_commands(project):
    own = project()
    learn(own, "a", "b", "c")
    assert "3 (waiting)" in (listed := tacl(own, "versions", "m")) and '"tacl promote m 3"' in listed
    assert "no candidate 9; waiting: 1, 2, 3" in tacl(own, "promote", "m", "9")
    assert "as 7" in tacl(own, "promote", "m", "latest")
    assert tacl(own, "promote", "m", "2", "--by", "ada") == 'version 2 of "m" is live\nstill waiting: 3\n'
    assert "live already" in tacl(own, "reject", "m", "2")
    done = json.loads(tacl(own, "reject", "m", "3", "--by", "bob", "--reason", "too slow", "--json"))
    assert (done["decision"], done["live"]) == ("rejected", 2)
    listed = tacl(own, "versions", "m")
    for words in ("1 (never live)", "2 (live)", "3 (rejected)", "version 2, by ada", "version 3, by bob: too slow"):
        assert words in listed


@pytest.mark.parametrize("seed", range(4))
def test_after_any_decisions_each_row_is_learnt_once_and_only_what_is_kept_has_files(project, seed):
    draw, written = random.Random(seed), []
    own = project(f'keep = {draw.choice([1, 2, 20])}\ngate = {{ approve = true, metric = "x", at_least = 1 }}')

    def add_row(result):
        name, row = draw.choice(["a.csv", "b.csv"]), f"row{len(written):02}"
        own.append(name, row) if (own.data / name).exists() else own.write(name, table(row))
        written.append(row)
        own.learn(**result)

    for _ in range(24):
        kept = list(labels(own)) or ["1"]
        with suppress(TaclError):
            match draw.choice(
                ["good", "good", "good", "bad", "bad", "promote", "promote", "reject", "back", "restart"]
            ):
                case "good" | "bad" as result:
                    add_row(GOOD if result == "good" else BAD)
                case "promote":
                    promote(own, draw.choice(kept))
                case "reject":
                    reject(own, draw.choice(kept))
                case "back":
                    own.store.roll_back(draw.choice([None, draw.randint(1, 6)]))
                case "restart":
                    own.restart()
        own.releases.maintain("m", set())
        assert len(rows := own.live_rows()) == len(set(rows))
    own.ledger().decide("release", None)
    add_row(GOOD)
    promote(own, max(labels(own), key=int))
    assert sorted(own.live_rows()) == written
    last = own.store.last()
    versions = [own.store.version(number + 1) for number in range(last.state.last_version)]
    assert len(outputs(own)) == sum(own.store.keeps_files(version, last) for version in versions)
