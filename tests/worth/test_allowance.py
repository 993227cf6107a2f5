"""The scheduler keeps a request within the energy that its budget allows."""

from driver import CPU, Driver, only
from tacl.core.domain import OVER_BUDGET, Energy
from tacl.core.events import LegEnded, RolledBack, WorkerLeft
from tacl.core.instructions import Settle


def ends(todo):
    return [(each.outcome.status, each.outcome.reason) for each in only(Settle, todo)]


def test_later_legs_and_a_new_start_get_only_what_is_left():
    pool = Driver()
    pool.request("a", most_j=100.0)
    pool.run(leg := pool.start("a", until=2))
    assert (leg.most_j, pool.start("a").most_j) == (100, 60)
    pool.feed(RolledBack("m"))
    assert pool.start(pool.state.requests["a"]).most_j == 60


def test_a_request_that_has_used_up_its_allowance_is_not_tried_again():
    pool = Driver()
    pool.request("a", most_j=100.0)
    todo = pool.feed(LegEnded(pool.start("a").attempt, "over_budget", 0, 1.0, Energy(95)))
    assert ends(todo) == [("cancelled", OVER_BUDGET)]
    assert [each.outcome.code for each in todo if isinstance(each, Settle)] == ["over_budget"]


def test_a_trainer_whose_error_reads_like_the_budgets_has_only_failed():
    pool = Driver()
    pool.request("a", most_j=100.0)
    assert not ends(pool.feed(LegEnded(pool.start("a").attempt, "failed", 0, 1.0, Energy(5), error=OVER_BUDGET)))


def test_a_lost_worker_ends_it_since_its_energy_is_not_known():
    pool = Driver(CPU, CPU)
    pool.request("a", most_j=100.0)
    [(status, reason)] = ends(pool.feed(WorkerLeft(pool.start("a").workers[0], "s", lost=True)))
    assert status == "cancelled" and "was lost" in reason
