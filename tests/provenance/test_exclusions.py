"""Starting over and excluding data, with the real watcher and store driven by hand."""

import os
import shutil
import sqlite3
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from learning import table
from tacl.actions import candidates, exclusions, provenance
from tacl.bus.messages import new_id
from tacl.core.events import Pinned
from tacl.core.instructions import Discard, Pin
from tacl.errors import TaclError
from tacl.sources.patterns import Patterns


def learn_each(own, *names):
    """One version for each name, whose file has two rows."""
    for name in names:
        row = name.rpartition("/")[2]
        own.write(f"{name}.csv", table(f"{row}1", f"{row}2"))
        assert own.learn()


def exclude(own, *paths):
    return exclusions.exclude(own.config, "m", paths, by="tester")


def from_scratch(own):
    answer = own.releases.pin(Pin(new_id(), "m", (), True, from_scratch=True))
    assert isinstance(answer, Pinned), answer
    own.train(answer.update)
    assert own.publish(answer.update).status == "published"
    own.releases.discard(Discard(answer.update, "m"))


def live_files(own):
    """The files whose rows the live model has. It fails if any row was learnt twice."""
    rows = own.live_rows()
    assert len(rows) == len(set(rows))
    return "".join(sorted({row[0] for row in rows}))


def test_from_scratch_learns_everything_once_and_can_be_rolled_back(project):
    own = project()
    learn_each(own, "a", "b")
    own.append("a.csv", "a3")
    from_scratch(own)
    live = own.store.live()
    assert (sorted(own.live_rows()), live.parent, live.base) == (["a1", "a2", "a3", "b1", "b2"], 2, None)
    assert own.look() == []
    own.store.roll_back()
    assert [hold.amount.rows for hold in own.ledger().holds()] == [1]


def test_from_scratch_takes_a_compacted_file_for_its_parts_and_says_what_is_gone(project):
    own = project()
    learn_each(own, "a", "b", "c")
    own.write("both.csv", table("a1", "a2", "b1", "b2"))
    for name in "ab":
        (own.data / f"{name}.csv").unlink()
    assert own.look() == []
    from_scratch(own)
    assert live_files(own) == "abc" and not provenance.show(own.config, "m").warnings
    (own.data / "c.csv").unlink()
    from_scratch(own)
    assert live_files(own) == "ab" and "lacks 2 rows" in provenance.show(own.config, "m").warnings[0]


def test_from_scratch_starts_from_start_from_even_when_that_has_expired(project, tmp_path):
    (tmp_path / "rows").write_text("pretrained")
    own = project(f'start_from = "{tmp_path}/rows"\nkeep = 1')
    learn_each(own, "a", "b", "c")
    own.releases.maintain("m", set())
    from_scratch(own)
    assert live_files(own) == "abcp"


@pytest.mark.parametrize(("train_on", "base"), [("new", 1), ("all", 1), ("new", None)])
def test_an_exclusion_names_the_versions_retrains_and_can_be_undone(project, train_on, base):
    own = project("" if base else "keep = 1", train_on=train_on)
    own.continues = train_on == "new"
    learn_each(own, "a", "day=2/b", "c", "d")
    before = {file: file.read_bytes() for file in own.data.rglob("*.csv")}
    change = exclude(own, "data/day=2")
    assert (change.exclusion.versions, change.files, change.retrains) == ((2, 3, 4), 1, True)
    assert exclude(own, str(own.data / "day=2")).exclusion == change.exclusion
    own.run()
    assert (live_files(own), own.store.live().base) == ("acd", base)
    assert before == {file: file.read_bytes() for file in own.data.rglob("*.csv")}

    own.write("day=2/e.csv", table("e1"))
    own.wipe_redis()
    own.restart()
    learn_each(own, "f")
    assert live_files(own) == "acdf" and not own.view().alerts
    from_scratch(own)
    assert live_files(own) == "acdf"

    assert exclusions.list_exclusions(own.config, "m") == [change.exclusion]
    exclusions.undo_exclusion(own.config, "m", change.exclusion.id, by="tester")
    own.learn()
    assert live_files(own) == "abcdef" and exclusions.list_exclusions(own.config, "m") == []


def test_a_watcher_asks_for_the_retraining_that_redis_has_lost_but_not_after_a_rollback(project, tacl):
    own = project()
    learn_each(own, "a", "b", "c")
    exclude(own, "a.csv")
    own.wipe_redis()
    own.look()
    assert own.bus.knows(request := exclusions.owed_request(own.ledger()).id)
    own.run()
    assert live_files(own) == "bc"
    assert "version 3 learnt data that is now excluded (a.csv)" in tacl("rollback", "m", "-c", own.config.path)[1]
    own.wipe_redis()
    own.look()
    assert not own.bus.knows(request) and "version 3 learnt data that is now excluded" in own.view().alerts[0]
    learn_each(own, "d")
    assert live_files(own) == "bcd"


def test_the_clean_version_goes_live_if_nothing_else_was_learnt_since(project):
    own = project()
    learn_each(own, "a", "b")
    number = exclude(own, "b.csv").exclusion.id
    answer, _ = own.run()
    assert (answer.status, answer.version, live_files(own), own.ledger().holds()) == ("published", 1, "a", [])
    exclusions.undo_exclusion(own.config, "m", number, by="tester")
    own.learn()
    assert live_files(own) == "ab"


def test_an_update_under_way_is_not_published_and_listed_data_is_not_trained_on(project):
    own = project()
    own.write("a.csv", table("a1"))
    own.write("b.csv", table("b1"))
    requests = own.look()
    own.train(update := own.pin(*requests).update)
    assert exclude(own, "b.*").exclusion.versions == ()
    assert own.publish(update).status == "stale"
    assert own.run(*requests)[1] == ["a1"] and own.look() == []


def test_rejected_and_renamed_files_stay_excluded(project):
    own = project('gate = { metric = "score", at_least = 1 }')
    own.write("a.csv", table("a1", "a2"))
    own.write("b.csv", table("b1", "b2"))
    own.learn(metrics={"score": 1})
    own.write("c.csv", table("c1"))
    own.learn(metrics={"score": 0})
    exclude(own, "b.csv", "c.csv")
    own.look()
    (own.data / "b.csv").rename(own.data / "z.csv")
    own.look()
    own.run(metrics={"score": 1})
    assert live_files(own) == "a" and own.look() == []


def test_retraining_does_not_go_ahead_unasked_when_most_data_is_gone(project):
    own = project()
    learn_each(own, "a", "b", "c", "d")
    for name in "bc":
        (own.data / f"{name}.csv").unlink()
    exclude(own, "a.csv")
    answer, _ = own.run()
    assert answer.status == "failed" and "--from-scratch" in answer.reason and live_files(own) == "abcd"
    from_scratch(own)
    assert live_files(own) == "d"


def test_an_inputs_partition_is_excluded_by_its_name_and_mistakes_exclude_nothing(project):
    own = project('inputs = { labels = "labels" }', train_on="all")
    for name in ("eu/day=1/a", "eu/day=2/b", "us/day=2/c"):
        own.write(f"{name}.csv", table(name[-1]))
    shutil.copytree(own.data, own.folder / "labels")
    own.learn()
    mistakes = {"day=3": "nothing in", "/etc": "not in the model's data", "data": "inside", "../x": "inside"}
    for path, said in mistakes.items():
        with pytest.raises(TaclError, match=said):
            exclude(own, "eu", path)
    assert exclude(own, "labels:day=2").exclusion.paths == ["labels:day=2"]
    assert (own.run()[1], own.inputs) == (["a", "b", "c"], {"labels": ["a"]})
    assert own.look() == [] and not own.view().alerts


@pytest.mark.parametrize("train_on", ["new", "all"])
def test_a_delta_partition_stays_excluded_through_a_compaction(project, train_on):
    deltalake, pa = pytest.importorskip("deltalake"), pytest.importorskip("pyarrow")

    def add(name, day):
        deltalake.write_deltalake(own.data, pa.table({"name": [name], "day": [day]}), mode="append", partition_by="day")
        return own.learn()

    own = project(train_on=train_on)
    own.continues = train_on == "new"
    for name, day in zip("abcd", (1, 2, 3, 2), strict=True):
        add(name, day)
    with pytest.raises(TaclError, match="exclude a partition"):
        exclude(own, "day=2/part-0.parquet")
    with pytest.raises(TaclError, match="nothing in"):
        exclude(own, "day=9")
    exclusion = exclude(own, "day=2").exclusion
    own.run()
    assert (exclusion.versions, live_files(own)) == ((2, 3, 4), "ac")
    deltalake.DeltaTable(own.data).optimize.compact()
    add("e", 2)
    add("f", 4)
    assert live_files(own) == "acf" and own.look() == []
    assert exclusions.undo_exclusion(own.config, "m", exclusion.id, by="tester").retrains
    own.run()
    assert live_files(own) == "abcdef"


names = st.lists(st.sampled_from(["a", "ab", "k=1", "k=10", "[x]"]), min_size=1, max_size=4)


@given(names, names)
def test_a_path_excludes_itself_and_what_is_under_it_and_only_in_its_own_source(pattern, path):
    is_partition = all("=" in part for part in pattern)
    rest = iter(path)
    expected = all(part in rest for part in pattern) if is_partition else path[: len(pattern)] == pattern
    assert Patterns(["/".join(pattern)]).match("/".join(path)) == expected
    assert not Patterns(["/".join(pattern)]).match("../labels/" + "/".join(path))


def test_a_waiting_candidate_that_learnt_excluded_data_is_replaced_and_cannot_go_live(project):
    own = project("gate = { approve = true }")
    learn_each(own, "a")
    candidates.promote(own.config, "m", 1, by="tester")
    learn_each(own, "b", "c")
    assert exclude(own, "b.csv").exclusion.versions == (2, 3)
    with pytest.raises(TaclError, match="excluded"):
        candidates.promote(own.config, "m", 3, by="tester")
    candidates.promote(own.config, "m", own.run()[0].version, by="tester")
    assert live_files(own) == "ac"
    learn_each(own, "d")
    exclude(own, "d.csv")
    assert (own.run()[0].version, own.ledger().state.waiting) == (4, ())
    learn_each(own, "e")
    candidates.promote(own.config, "m", 6, by="tester")
    assert live_files(own) == "ace"


def test_a_value_is_excluded_from_an_sql_table(project, tmp_path):
    pytest.importorskip("sqlalchemy")
    with closing(sqlite3.connect(tmp_path / "shop.db", isolation_level=None)) as database:
        database.execute("CREATE TABLE orders (name TEXT, id INTEGER PRIMARY KEY, shop INTEGER)")
        database.execute("INSERT INTO orders VALUES ('a', 1, 7), ('b', 2, 8), ('c', 3, NULL)")
    own = project(data=f'{{ sql = "sqlite:///{tmp_path}/shop.db", table = "orders", cursor = "id" }}')
    own.learn()
    with pytest.raises(TaclError, match='no column "store"'):
        exclude(own, "store=8")
    assert exclude(own, "shop=8").exclusion.versions == (1,)
    own.run()
    assert live_files(own) == "ac"


def test_the_alert_advises_a_submit_only_once_the_retraining_has_come_to_nothing(project):
    own = project("settle = 0\ngate = { approve = true }")
    learn_each(own, "a", "b", "c")
    candidates.promote(own.config, "m", 2, by="tester")
    exclude(own, "a.csv")
    candidates.reject(own.config, "m", 3, by="tester")
    own.wipe_redis()
    own.look()
    assert "an update has been asked for" in own.view().alerts[0]
    own.settle([exclusions.owed_request(own.ledger())], "failed")
    own.look()
    assert '"tacl submit m" replaces it' in own.view().alerts[0]


def twenty(*letters):
    return [f"{letter}{number}" for letter in letters for number in range(20)]


@pytest.mark.parametrize("train_on", ["new", "all"])
@pytest.mark.parametrize("is_learnt", [True, False])
def test_excluded_rows_do_not_come_back_in_another_file_but_their_correction_is_learnt(project, train_on, is_learnt):
    own = project("settle = 0", train_on=train_on)
    own.continues = train_on == "new"
    own.write("a.csv", table(*twenty("a")))
    own.learn()
    own.write("b.csv", table(*twenty("b")))
    if is_learnt:
        own.learn()
    exclude(own, "b.csv")
    own.run()
    own.write("more/merged.csv", table(*twenty("c", "b")))
    own.learn()
    own.learn()
    assert live_files(own) == "a" and [hold.paths for hold in own.ledger().holds()] == [("more/merged.csv",)]
    if is_learnt and train_on == "new":
        return  # It is held as any file that overlaps a learnt one.
    own.write("more/merged.csv", table(*twenty("c")))
    own.learn()
    assert live_files(own) == "ac" and own.ledger().holds() == []
    own.write("corrected.csv", table("x", *twenty("b")[1:]))
    own.learn()
    assert live_files(own) == "abcx"


@pytest.mark.parametrize("train_on", ["new", "all"])
def test_rows_that_follow_an_excluded_files_in_a_longer_export_are_not_lost_unseen(project, train_on):
    own = project("settle = 0", train_on=train_on)
    own.continues = train_on == "new"
    for letter in "abd":
        own.write(f"{letter}.csv", table(*twenty(letter)))
        own.learn()
    exclude(own, "b.csv")
    own.run()
    own.write("later/export.csv", table(*twenty("b", "c")))
    own.learn()
    if train_on == "new":
        assert live_files(own) == "acd"
        return
    assert live_files(own) == "ad" and own.ledger().decide("release", None)[0].reason == "excluded"
    own.learn(60)
    assert live_files(own) == "abcd" and own.ledger().holds() == []


def test_parquet_rows_are_recognised_across_files_and_a_vanished_file_is_reported(project):
    pa, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")

    def write(name, rows):
        parquet.write_table(pa.table({"name": rows}), own.data / f"{name}.parquet")

    own = project("settle = 0", train_on="all")
    own.continues = False
    for letter in "abc":
        write(letter, twenty(letter))
    own.learn()
    (own.data / "c.parquet").unlink()
    assert exclude(own, "b.parquet", "c.parquet").untraceable_files == 1
    write("even", twenty("b", "d")[::2])
    write("odd", twenty("b", "d")[1::2])
    write("other", twenty("e"))
    own.run()
    assert live_files(own) == "ae" and own.ledger().holds()[0].paths == ("even.parquet", "odd.parquet")


def test_a_rejected_file_that_is_corrected_in_place_is_not_held_for_overlapping_itself(project):
    own = project('settle = 0\ngate = { metric = "score", at_least = 1 }')
    own.write("a.csv", table(*twenty("a", "b")))
    own.learn(metrics={"score": 0})
    own.write("a.csv", table(*twenty("a"), "c"))
    own.learn(metrics={"score": 1})
    assert live_files(own) == "ac" and own.ledger().holds() == []


def test_rejected_data_with_excluded_rows_is_held_once_and_the_rest_is_learnt(project):
    own = project('settle = 0\ngate = { metric = "score", at_least = 1 }')
    own.write("merged.csv", table(*twenty("a", "b")))
    own.learn(metrics={"score": 0})
    own.write("b.csv", table(*twenty("b")))
    os.utime(own.data / "b.csv", (0, 0))
    exclude(own, "b.csv")
    own.write("c.csv", table(*twenty("c")))
    own.learn(metrics={"score": 1})
    assert live_files(own) == "c" and [hold.reason for hold in own.ledger().holds()] == ["excluded"]
