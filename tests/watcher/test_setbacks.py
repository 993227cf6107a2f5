"""Failed, rejected and forgotten requests never strand their data."""

import os
import random

import pytest

from learning import table
from tacl.core.events import Pinned
from tacl.errors import TaclError


def work(own, seconds=6, *, breaks=lambda rows: "bad" in rows):
    """Run each open request by itself, with a trainer that fails on some rows. Return how many there were."""
    requests = own.look(seconds)
    for request in requests:
        pinned = own.pin(request)
        if isinstance(pinned, Pinned) and breaks(own.train(pinned.update)):
            own.settle([request], "failed", reason="ValueError: bad")
        else:
            own.run(request)
    return len(requests)


def test_a_broken_script_is_tried_ever_more_seldom_and_holds_nothing(project):
    own = project("trigger = { files = 12 }")
    for number in range(12):
        own.write(f"{number}.csv", table(number))
    tries = [work(own, 100, breaks=bool) for _ in range(30)]
    assert sum(tries[:10]) > sum(tries[20:]) and sum(tries) < 30
    own.look()
    assert own.view().failed.files == 12
    assert own.ledger().holds() == []
    own.restart()
    work(own)
    assert sorted(map(int, own.live_rows())) == list(range(12))


def test_retries_do_not_grow_with_the_requests_that_a_broken_script_has_failed(project):
    own = project()
    for number in range(20):
        own.write(f"{number}.csv", table(number))
        work(own, breaks=bool)
    assert sum(work(own, 100, breaks=bool) for _ in range(12)) <= 5
    for _ in range(3):
        work(own, 300)
    assert sorted(map(int, own.live_rows())) == list(range(20))


def test_only_the_file_at_fault_is_held_and_mending_it_is_enough(project):
    own = project()
    names = [f"{number:02}" for number in range(16)]
    for name in names:
        own.write(f"{name}.csv", table("bad" if name == "05" else name))
    for _ in range(25):
        work(own, 30)
    (hold,) = own.ledger().holds()
    assert (hold.reason, hold.paths, hold.detail) == ("failed", ("05.csv",), "ValueError: bad")
    assert len(own.live_rows()) == 15
    own.write("05.csv", table("05"))
    assert own.learn(40) == ["05"]
    assert own.ledger().holds() == []


def test_bad_rows_of_a_growing_file_are_held_and_later_ones_learnt(project):
    own = project()
    own.write("a.csv", table("a"))
    own.learn()
    for row in ("bad", "b", "c"):
        own.append("a.csv", row)
        for _ in range(3):
            work(own, 0)
    assert own.live_rows() == ["a", "b", "c"]
    assert [hold.amount.rows for hold in own.ledger().holds()] == [1]


def test_data_that_failed_under_a_broken_script_follows_the_next_version(project):
    own = project()
    own.write("a.csv", table("a"))
    work(own, breaks=bool)
    own.write("b.csv", table("b"))
    work(own, 2)
    work(own, 0)
    assert own.live_rows() == ["b", "a"]


def test_a_failed_file_that_is_mended_is_offered_at_once_whatever_the_trigger(project):
    own = project("trigger = { rows = 2 }")
    own.write("a.csv", table("a", "bad"))
    work(own)
    assert own.look(0) == []
    own.write("a.csv", table("a-mended-row"))
    assert own.learn(2) == ["a-mended-row"]


def test_rejected_data_joins_the_next_update_without_a_loop(project):
    own = project('gate = { metric = "score", at_least = 1 }')
    for rejections, name in enumerate("abc", 1):
        own.write(f"{name}.csv", table(name))
        assert own.learn(metrics={"score": 0}) == list("abc")[:rejections]
        own.wipe_redis()
        own.restart()
        assert own.look(10_000) == []
        assert (own.view().rejections_in_a_row, len(own.view().alerts)) == (rejections, rejections == 3)
    own.write("d.csv", table("d"))
    own.learn(metrics={"score": 1})
    own.look()
    assert (own.live_rows(), own.view().alerts, own.view().holds) == (list("abcd"), (), ())


@pytest.mark.parametrize("restart", [False, True])
def test_after_a_wipe_unlearnt_data_is_requested_again(project, restart):
    own = project()
    own.write("a.csv", table("a"))
    own.learn()
    own.write("b.csv", table("b"))
    own.look()
    own.wipe_redis()
    if restart:
        own.restart()
    assert own.learn() == ["b"]
    assert len(own.offers()) == 1


def test_a_restart_does_not_repeat_an_open_request(project):
    own = project()
    own.write("a.csv", table("a"))
    before = own.look()
    own.restart()
    assert own.look() == before
    assert own.view().requested.rows == 1


@pytest.mark.parametrize("seed", range(int(os.environ.get("TACL_TEST_SEEDS", 8))))
def test_each_row_is_new_exactly_once_whatever_happens(project, seed):
    rng, own = random.Random(seed), project('settle = 0\nkeep = 1000\ngate = { metric = "score", at_least = 1 }')
    written, started, unfinished = [], [], {}

    def add():
        name = rng.choice([*(file.name for file in sorted(own.data.iterdir())), f"{len(written)}.csv"])
        rows = [f"r{len(written) + at}" for at in range(rng.randint(1, 3))]
        text = table(*rows) if not (own.data / name).exists() else unfinished.pop(name, "") + table(*rows)[11:]
        if rng.random() < 0.3:  # The writer stops in the middle of a cell.
            text, unfinished[name] = text[:-4], text[-4:]
        own.write(name, text, "a")
        written.extend(rows)

    def rename():
        if files := sorted(own.data.iterdir()):
            file, name = rng.choice(files), f"moved-{rng.getrandbits(32)}.csv"
            file.rename(own.data / name)
            unfinished[name] = unfinished.pop(file.name, "")

    def start():
        requests = own.look(0)[: rng.randint(0, 3)]
        answer = own.pin(*requests)
        if not isinstance(answer, Pinned) and answer.status == "outdated":  # The scheduler lists the data anew.
            answer = own.pin()
        if isinstance(answer, Pinned):
            started.append((answer.update, requests))
        else:
            own.settle(requests, answer.status)

    def finish():
        if started:
            update, requests = started.pop(rng.randrange(len(started)))
            try:
                own.train(update)
            except TaclError:
                return own.settle(requests, "failed")
            if rng.random() < 0.2:
                return own.settle(requests, "failed")
            answer = own.publish(update, metrics={"score": rng.random() * 4})
            if rng.random() < 0.3:
                own.restart()
                assert own.publish(update, metrics={"score": 0}) == answer
            if answer.status != "stale" and rng.random() < 0.8:
                own.settle(requests, answer.status)
        return None

    def roll_back():
        state = own.ledger().state
        if others := [version for version in range(1, state.last_version + 1) if version != state.live]:
            own.store.roll_back(rng.choice(others))

    def release():
        own.ledger().decide("release", None)

    steps = [add] * 5 + [start, finish] * 4 + [own.look, rename, roll_back, release, own.restart, own.wipe_redis]
    for _ in range(60):
        rng.choice(steps)()
        live = own.live_rows()
        assert len(live) == len(set(live)) and set(live) <= set(written)
    for name, rest in unfinished.items():
        own.write(name, rest, "a")
    for _ in range(4):
        release()
        own.learn(4000, metrics={"score": 1})
    assert sorted(own.live_rows()) == sorted(written)
