"""Random planning problems, and slow, obvious twins of the planner's kernels that share no code with them."""

import math
from collections import defaultdict
from itertools import pairwise
from random import Random

from tacl.core.domain import NEVER, Costs, Hardware, Penalty, Tariff, WorkerInfo
from tacl.estimates.modes import Mode, Needs
from tacl.planner import Options, Planner
from tacl.planner.observation import Bound, ClassInfo, ClusterInfo, Observation, UpdateInfo

SLACK_S = 1e-3


def job_of(modes, *, epochs=1, arrival_s=0.0, due_s=NEVER, weight=1.0, penalty=None, model=None, **more):
    bounds = (Bound(arrival_s, due_s, weight, penalty or Penalty()),)
    job = UpdateInfo(model, bounds, ("net", {}), 1.0, 1.0, epochs, 0, modes, True, False, model is None, True)
    return job._replace(**more)


def problem_of(workers, jobs, *, now_s=0.0, tariff=None, costs=None):
    lanes = defaultdict(tuple)
    for name, job in jobs.items():
        if job.model is not None:
            lanes[job.model] += (name,)
    groups = {}
    for name, count in workers.items():
        members = [WorkerInfo(f"{name}-{n}", "s", Hardware(name, "gpu", 16.0), most_legs=8) for n in range(count)]
        groups[name] = ClassInfo(members[0], members)
    return Observation(now_s, jobs, dict(lanes), ClusterInfo(workers, costs or Costs(), tariff or Tariff(), groups))


def size_of(job, worker_class):
    """In workers."""
    needs = next(mode.needs for mode in job.modes if mode.worker_class == worker_class)
    return job.width * (needs.load if needs.packs else 1.0)


def random_problem(seed, *, most_jobs=14, lanes=True, flat=False, uneven=False):
    """Updates of seconds or of days, at Unix time or at 0, with every penalty and sometimes negative prices.

    In an `uneven` one, some take part of a worker and some several.
    """
    rng = Random(seed)
    now_s, unit_s = rng.choice([0.0, 1.8e9]), rng.choice([0.5, 60.0, 8000.0])
    workers = {f"class{n}": rng.randint(1, 3) for n in range(rng.randint(1, 3))}
    starts_s = sorted(now_s + unit_s * rng.uniform(0, 200) for _ in range(0 if flat else rng.choice([0, 1, 12])))
    tariff = Tariff((0.0, *starts_s), tuple(rng.uniform(0.1 if flat else -0.3, 1) for _ in range(len(starts_s) + 1)))
    arrivals_s = sorted(now_s + unit_s * rng.uniform(0, 30) for _ in range(rng.randint(1, most_jobs)))
    ways = [(name, limit) for name in workers for limit in (None, 150.0)]
    recipes = {}
    for model in ("a", "b", None):
        recipes[model] = [
            Mode(*way, 0.0, rng.uniform(20, 300), unit_s / 9, unit_s / 3, 0.0, unit_s * rng.uniform(0.2, 2))
            for way in rng.sample(ways, rng.randint(1, len(ways)))
        ]
    jobs = {}
    for number, arrival_s in enumerate(arrivals_s):
        model, samples = rng.choice(["a", "b", None, None] if lanes else [None]), rng.uniform(0.2, 2)
        jobs[f"u{number}"] = job_of(
            [mode._replace(epoch_s=mode.sample_s * (samples + 0.5), max_samples=3.0) for mode in recipes[model]],
            epochs=rng.randint(1, 12),
            arrival_s=arrival_s,
            due_s=arrival_s + unit_s * rng.uniform(1, 60),
            weight=rng.choice([1.0, 3.0]),
            penalty=Penalty(rng.choice(["default", "indicator", "linear", "exponential"]), 10.0, 40 * unit_s),
            model=model,
            samples=samples,
            all_samples=samples,
            movable=model is not None or rng.random() < 0.7,
        )
        if uneven and model is None:
            job, needs = jobs[f"u{number}"], Needs(True, rng.choice([0.25, 0.4, 0.7]), 1.0)
            if rng.random() < 0.3:
                job = job._replace(width=min(workers[mode.worker_class] for mode in job.modes), movable=False)
            else:
                job = job._replace(modes=[mode._replace(needs=needs) for mode in job.modes])
            jobs[f"u{number}"] = job
    return problem_of(workers, jobs, now_s=now_s, tariff=tariff)


def planned(problem, moves, seed=0, **options):
    planner = Planner(seed, Options(live=False, **options))
    planner.absorb(problem)
    planner.improve(moves)
    return planner


def energy_cost(tariff, watts, start_s, end_s):
    edges_s = [-math.inf, *tariff.starts_s[1:], math.inf]
    overlaps_s = [max(0.0, min(end_s, high) - max(start_s, low)) for low, high in pairwise(edges_s)]
    return watts * sum(price * overlap_s for price, overlap_s in zip(tariff.prices, overlaps_s, strict=True)) / 3.6e6


def lateness_cost(costs, bound, end_s):
    late_s, penalty = end_s - bound.due_s, bound.penalty
    if late_s <= SLACK_S:
        return 0.0
    hourly = costs.late_cost_per_hour * late_s / 3600
    by_kind = {
        "default": costs.miss_cost + hourly,
        "indicator": 1e6 + hourly,
        "linear": penalty.eta * late_s / 3600,
        "exponential": penalty.eta * math.expm1(min(late_s / penalty.scale_s, 100)),
    }
    return bound.weight * by_kind[penalty.kind]


def checked_cost(problem, legs):
    """Assert that the legs can happen and serve every update once. Returns their energy cost plus penalties."""
    cluster, by_update, cost = problem.cluster, defaultdict(list), 0.0
    for leg in legs:
        by_update[leg.updates].append(leg)
        beside = [o for o in legs if o.worker_class == leg.worker_class and o.start_s <= leg.start_s < o.end_s - 1e-4]
        used = sum(size_of(problem.updates[o.updates[0]], o.worker_class) for o in beside)
        assert used <= cluster.workers[leg.worker_class] + 1e-6
    assert sorted(name for names in by_update for name in names) == sorted(problem.updates)
    for names, own in by_update.items():
        jobs = [problem.updates[name] for name in names]
        assert len(names) == 1 or "".join(f"{n}," for n in names) in "".join(
            f"{n}," for n in problem.lanes[jobs[0].model]
        )
        assert sum(leg.epochs for leg in own) == max(job.epochs for job in jobs)
        assert len(own) == 1 or jobs[0].movable
        free_s, more = max(problem.now_s, *(job.bounds[0].arrival_s for job in jobs)), sum(j.samples for j in jobs[1:])
        for leg in own:
            [mode] = [mode for mode in jobs[0].modes if mode[:2] == (leg.worker_class, leg.power_limit_w)]
            takes_s = leg.epochs * (mode.epoch_s + mode.sample_s * more)
            takes_s += mode.startup_s if leg is own[0] else mode.handover_s
            assert leg.epochs > 0 and jobs[0].all_samples + more <= mode.max_samples
            assert leg.start_s >= free_s - SLACK_S and abs(leg.start_s + takes_s - leg.end_s) < SLACK_S
            free_s = leg.end_s
            cost += energy_cost(cluster.tariff, jobs[0].width * mode.watts, leg.start_s, leg.end_s)
        cost += sum(lateness_cost(cluster.costs, job.bounds[0], free_s) for job in jobs)
    legs_of = {name: own for names, own in by_update.items() for name in names}
    for lane in problem.lanes.values():
        for earlier, later in pairwise(legs_of[name] for name in lane):
            assert earlier is later or earlier[-1].end_s <= later[0].start_s + SLACK_S
    return cost
