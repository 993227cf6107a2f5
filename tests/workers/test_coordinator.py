"""The coordinator's rules on a fake clock, with made-up trainers and a toy allocator."""

from statistics import fmean

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from tacl.core.domain import TOLERANCE, Leg
from tacl.core.events import Loaded
from tacl_workers.sharing.coordinator import Coordinator, Grant, HookReport, LegObservation
from tacl_workers.sharing.load import LoadReporter
from tacl_workers.sharing.probe import Probe

TICK_S, BATCH_S, DEVICE_GB = 0.25, 0.001, 40.0


class Trainer:
    """It takes what it needs up to its cap, and applies a cap between batches, `lag` ticks after it was set."""

    def __init__(self, name, guaranteed=False, gb=4.0, floor_gb=1.0, *, hooked=True, lag=0, **more):
        self.leg = Leg(name, name, "m", ("w",), 9, 9, 1.0, name, guaranteed=guaranteed, **{"memory_gb": gb} | more)
        self.gb, self.floor_gb, self.hooked, self.lag = gb, floor_gb, hooked, lag
        self.grants, self.held_gb, self.running, self.being_killed = [Grant()], 0.0, False, False
        self.pace, self.phase, self.listening, self.batches, self.seen = None, "training", True, 0.0, {}
        self.batch_s = lambda: BATCH_S

    @property
    def grant(self):
        return self.grants[-1]

    def tick(self):
        self.running |= self.grant.admitted
        if not self.running or (self.grant.signalled and not self.grant.share) or not self.listening:
            return
        applied = self.grants[max(0, len(self.grants) - 1 - self.lag)] if self.pace else self.grant
        capped = self.hooked and applied.cap_gb is not None and not applied.guaranteed
        assert not capped or applied.cap_gb >= self.floor_gb - 1e-9
        self.held_gb = min(self.gb, applied.cap_gb) if capped else self.gb
        if self.hooked:
            before, worked_s = self.pace or HookReport(), TICK_S * applied.share
            self.batches += worked_s / self.batch_s()
            totals = self.phase, round(self.batches), before.busy_s + worked_s
            self.pace = HookReport(before.beat + 1, applied.serial, not applied.share, *totals, self.gb, self.floor_gb)


class Device:
    def __init__(self, *trainers, neighbours=8, low_priority=False):
        self.coordinator = Coordinator(DEVICE_GB, neighbours=neighbours, gpu=True, low_priority=low_priority)
        self.now_s = 0.0
        self.trainers = list(trainers)

    def add(self, *arguments, **options):
        self.trainers.append(trainer := Trainer(*arguments, **options))
        return trainer

    def run(self, seconds, watch=lambda: None):
        watched = []
        for _ in range(round(seconds / TICK_S)):
            seen = [
                LegObservation(t.leg, t.running, being_killed=t.being_killed, pace=t.pace, **t.seen)
                for t in self.trainers
            ]
            grants = self.coordinator.decide(seen, self.now_s)
            self.trainers = [each for each in self.trainers if not each.being_killed]
            for trainer in self.trainers:
                trainer.grants.append(grants[trainer.leg.attempt])
                trainer.tick()
                trainer.being_killed = bool(trainer.grant.preempted)
            self.now_s += TICK_S
            watched.append(watch())
        return watched


def pair(harm=0.0, **options):
    """The guaranteed leg is slowed by `harm` at a share of 1."""
    neighbour = Trainer("n")
    device = Device(neighbour, **options)
    device.run(2)
    guaranteed = device.add("g", True)
    guaranteed.batch_s = lambda: BATCH_S * (1 + harm * neighbour.grant.share)
    return device, guaranteed, neighbour


def shares_after(batch_times, low_priority=False, gap_share=0.0):
    probe, shares = Probe(low_priority=low_priority), []
    totals = [(0, 0.0), (3, 99.0)]
    for batch_s in batch_times:
        totals.append((totals[-1][0] + 5, totals[-1][1] + 5 * batch_s))
    for each in totals:
        probe.observe(*each, alone=not probe.share, wanted=True, gap_share=gap_share)
        shares.append(probe.share)
    return probe, shares[2:]


def test_the_baseline_is_the_median_of_three_samples_after_a_warm_up_and_a_bad_sample_halves_and_holds():
    probe, shares = shares_after([1, 9, 0.5, 1.049, 1, 1.051, 1, 1, 1, 1])
    assert probe.baseline_s == 1
    assert shares == pytest.approx([0, 0, 0.05, 0.1, 0.15, 0.075, 0.075, 0.075, 0.075, 0.125])


def test_three_bad_samples_in_a_row_bring_a_new_baseline():
    assert shares_after([1, 1, 1, 2, 2, 1, 2, 2])[1][-1] > 0
    probe, shares = shares_after([1, 1, 1, 2, 2, 2, *[2] * 5])
    assert shares[5:] == [0] * 5 + [0.05] and probe.baseline_s == 2


def test_beside_neighbours_of_low_priority_a_slow_sample_is_bad_only_if_the_mean_is_too():
    assert shares_after([*[1] * 6, 1.2, 1, 1.3], low_priority=True)[1] == [0, 0, 0.25, 0.5, 0.75, 1, 1, 1, 0.5]


def test_the_share_starts_at_the_gaps_and_stays_beyond_them_only_while_that_costs_next_to_nothing():
    shares = shares_after([1, 1, 1, 1, 1.03, 1, 1, 1, 1, 1.01, 1.01], gap_share=0.4)[1]
    assert shares == pytest.approx([0, 0, 0.4, 0.45, 0.4, 0.4, 0.4, 0.4, 0.45, 0.5, 0.55])


def test_within_the_gaps_one_slow_sample_is_chance_and_a_slow_mean_halves_the_share():
    assert shares_after([1, 1, 1, 1.1, 1.2, 1.2], gap_share=0.4)[1][2:] == pytest.approx([0.4, 0.45, 0.4, 0.2])


@pytest.mark.parametrize(
    ("neighbours", "arrivals", "left"),
    [
        (0, "pppo", "pppo"),
        (0, "ppg", "g"),
        (0, "gp", "p"),
        (0, "ppn", "n"),
        (0, "np", "p"),
        (1, "pn", "pn"),
        (1, "nno", "no"),
        (2, "pnp", "pp"),
        (2, "ppn", "pp"),
    ],
)
def test_packed_legs_run_freely_together_and_neighbours_only_beside_a_single_leg(neighbours, arrivals, left):
    """The letters are: packed, packed and opportunistic, guaranteed, and neighbour."""
    device = Device(neighbours=neighbours)
    for number, kind in enumerate(arrivals):
        device.add(f"{kind}{number}", kind in "pg", packed=kind in "po")
        device.run(6)
    assert "".join(each.leg.attempt[0] for each in device.trainers) == left
    assert all(each.running for each in device.trainers)
    assert all(each.grant.share == 1 and not each.grant.signalled for each in device.trainers if each.leg.packed)


def test_a_guaranteed_leg_that_ends_before_its_hook_is_read_is_not_taken_for_one_without():
    device = Device(neighbour := Trainer("n"))
    device.run(1)
    device.add("g", True, hooked=False).seen = {"epochs_done": 3, "hooked": True}
    assert not any(device.run(2, lambda: neighbour.grant.preempted))


def test_a_trainer_that_has_become_faster_gets_a_new_baseline():
    probe, shares = shares_after([2, 2, 2, 2, *[1] * 8])
    assert shares[6:] == [0] * 5 + [0.05] and probe.baseline_s == 1


def test_the_pause_after_bad_samples_lasts_until_the_lost_time_is_made_up():
    shares = shares_after([1, 1, 1, *[1.3] * 3, *[1] * 21])[1]
    assert not any(shares[5:21]) and shares[-1]


def test_a_guaranteed_leg_starts_once_its_neighbour_has_paused_and_shrunk_and_memory_returns_after_the_baseline():
    device, guaranteed, neighbour = pair()
    assert (neighbour.grant.share, neighbour.grant.cap_gb) == (1, None)
    device.run(0.25)
    assert (neighbour.grant.share, neighbour.held_gb, guaranteed.grant.admitted) == (0, 1, False)
    device.run(0.25)
    assert guaranteed.grant.admitted and neighbour.grant.signalled
    assert set(device.run(3, lambda: (neighbour.grant.share, neighbour.held_gb))) == {(0, 1)}
    device.run(25)
    assert (neighbour.grant.share, neighbour.held_gb, neighbour.grant.signalled) == (1, 4, False)


@pytest.mark.parametrize("harm", [0.1, 0.3, 1.0, 3.0])
@pytest.mark.parametrize("low_priority", [False, True])
def test_the_mean_batch_time_stays_within_the_tolerance_while_the_neighbour_gets_on(harm, low_priority):
    device, guaranteed, neighbour = pair(harm, low_priority=low_priority)
    shares = device.run(200, lambda: neighbour.grant.share)
    assert guaranteed.pace.busy_s / guaranteed.pace.batches <= BATCH_S * (1 + TOLERANCE)
    assert fmean(shares) > 0.25 * TOLERANCE / harm
    assert neighbour.grant.low_priority == low_priority and not guaranteed.grant.low_priority


@pytest.mark.parametrize("upset", ["phase", "power limit", "silence", "hurry"])
def test_neighbours_stand_still_when_the_baseline_cannot_be_trusted_or_the_bound_is_tight(upset):
    device, guaranteed, neighbour = pair()
    device.run(30)
    guaranteed.phase = "validation" if upset == "phase" else "training"
    guaranteed.seen = {"power_limit_w": 200.0} if upset == "power limit" else {}
    guaranteed.listening, guaranteed.leg = upset != "silence", replace(guaranteed.leg, hurried=upset == "hurry")
    assert device.run(5.5 if upset == "silence" else 0.5, lambda: neighbour.grant.share)[-1] == 0
    assert not any(device.run(60 if upset in ("silence", "hurry") else 2.5, lambda: neighbour.grant.share))
    guaranteed.listening, guaranteed.leg = True, replace(guaranteed.leg, hurried=False)
    assert 0 < device.run(6, lambda: neighbour.grant.share)[-1] < 0.5


def test_several_neighbours_have_the_same_share_and_run_freely_once_the_guaranteed_leg_is_gone():
    device, guaranteed, neighbour = pair()
    other = device.add("o", hooked=False)
    device.run(30)
    assert neighbour.grant.share == other.grant.share == guaranteed.grant.neighbours_share > 0
    assert other.grant.signalled and not neighbour.grant.signalled
    device.trainers.remove(guaranteed)
    device.run(0.25)
    assert neighbour.grant.share == other.grant.share == 1


def test_a_share_that_rose_during_a_neighbours_start_up_is_found_anew_when_it_begins_to_train():
    device = Device(Trainer("g", True), neighbour := Trainer("n", hooked=False))
    assert device.run(30, lambda: neighbour.grant.share)[-1] == 1
    neighbour.hooked = True
    assert device.run(0.5, lambda: neighbour.grant.share)[-1] <= 0.1


def test_a_neighbour_that_does_not_shrink_in_ten_seconds_is_ended_and_is_gone_before_the_start():
    device, guaranteed, neighbour = pair()
    neighbour.listening = False
    assert not any(device.run(10, lambda: neighbour.grant.preempted or guaranteed.grant.admitted))
    assert device.run(0.75, lambda: (neighbour in device.trainers, guaranteed.grant.admitted)) == [
        (True, False),
        (False, False),
        (False, True),
    ]
    assert "10 s" in neighbour.grant.preempted and guaranteed.grant.cap_gb is None


def test_with_no_guaranteed_leg_it_is_the_newcomer_that_gives_up():
    device = Device(first := Trainer("a"))
    device.run(1)
    first.listening, second = False, device.add("b")
    device.run(11)
    assert device.trainers == [first] and not second.running


@pytest.mark.parametrize(("memory_gb", "left"), [(0, ""), (30, "ab"), (34, "a"), (36, "")])
def test_the_newest_neighbours_go_until_the_floors_fit_and_an_unknown_need_takes_all(memory_gb, left):
    device = Device(Trainer("a", floor_gb=2), Trainer("b", floor_gb=2))
    device.run(1)
    guaranteed = device.add("g", True, memory_gb=memory_gb)
    device.run(2)
    assert "".join(each.leg.attempt for each in device.trainers) == left + "g" and guaranteed.running


def test_a_trainer_that_reports_no_batch_times_gets_no_neighbours_and_is_remembered():
    device = Device(neighbour := Trainer("n"))
    device.run(1)
    guaranteed = device.add("g", True, hooked=False)
    assert not any(device.run(60, lambda: neighbour.grant.share or neighbour.grant.preempted))
    device.run(2)
    assert device.trainers == [guaranteed] and not device.coordinator.paced
    device.trainers = [neighbour := Trainer("n2")]
    device.run(1)
    device.add("g", True, hooked=False)
    device.run(0.25)
    assert "no batch times" in neighbour.grant.preempted


def test_when_the_guaranteed_legs_demand_jumps_it_spills_then_the_neighbour_shrinks_then_its_cap_grows():
    device = Device(guaranteed := Trainer("g", True), neighbour := Trainer("n", gb=15, lag=2))
    device.run(10)
    guaranteed.gb = 30
    steps = device.run(2, lambda: (guaranteed.grant.cap_gb >= 30, neighbour.held_gb <= 7))
    assert list(dict.fromkeys(steps)) == [(False, False), (False, True), (True, True)]


def test_memory_is_traded_towards_the_leg_that_gains_most_from_it():
    device = Device(keen := Trainer("keen", gb=30))
    device.run(1)
    calm = device.add("calm", gb=30)
    keen.batch_s = lambda: BATCH_S * (1 + (30 - keen.held_gb) / 5)
    calm.batch_s = lambda: BATCH_S * (1 + (30 - calm.held_gb) / 500)
    assert max(device.run(90, lambda: keen.held_gb + calm.held_gb)) <= DEVICE_GB + 1e-6
    assert keen.held_gb > 28 and calm.held_gb > 6


ARRIVALS = st.tuples(st.booleans(), st.floats(1, 36), st.floats(0.05, 1), st.booleans(), st.integers(0, 6))


@settings(max_examples=40)
@given(st.lists(st.tuples(st.none() | ARRIVALS, st.sampled_from([0.25, 1, 6])), max_size=8))
def test_whoever_comes_and_goes_the_device_is_never_overdrawn_and_a_guaranteed_leg_has_its_memory(steps):
    device = Device()
    for number, (arrival, seconds) in enumerate(steps):
        if arrival:
            guaranteed, gb, part, hooked, lag = arrival
            device.add(str(number), guaranteed, gb, gb * part, hooked=hooked, lag=lag)
        else:
            device.trainers = device.trainers[1:]
        assert max(device.run(seconds, lambda: sum(each.held_gb for each in device.trainers))) <= DEVICE_GB + 1e-6
    device.run(11)
    assert [each.running for each in device.trainers if each.leg.guaranteed] in ([], [True])


def test_the_load_is_told_after_three_seconds_then_every_fifteen_over_the_last_thirty():
    gauge, told = LoadReporter("w"), {}
    for second in range(60):
        attempts = ("a",) if second < 50 else ("a", "b")
        gauge.note(second, attempts, 1.0 if second < 2 else 0.0, free_gb=second, paced=True)
        told[second] = gauge.report(second)
    assert {second: each for second, each in told.items() if each} == {
        3: Loaded("w", ("a",), 0.5, 0),
        18: Loaded("w", ("a",), 0.105, 0),
        33: Loaded("w", ("a",), 0, 3),
        48: Loaded("w", ("a",), 0, 18),
        53: Loaded("w", ("a", "b"), 0, 50),
    }
    gauge.note(99, ("c",), None, 1.0, paced=True)
    assert gauge.report(999) is None
