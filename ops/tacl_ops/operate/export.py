"""`tacl export`: the requests that were trained, the pool and its learnt profiles, as a scenario."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from statistics import fmean, median

from msgspec.structs import replace

from tacl.core.domain import LARGEST, Energy, Penalty, Tariff
from tacl.core.tariff import between
from tacl.core.units import show_amount
from tacl.errors import TaclError
from tacl.machine import State
from tacl.views.history.records import Digest, RequestRecord
from tacl.views.history.updates import updates_of
from tacl.views.pools import currency_of
from tacl_ops.operate.text import clock, counted
from tacl_ops.simulator.scenario import ClassRow, ProfileRow, RequestRow, Scenario, ScenarioSettings

# A scenario has no request without a bound.
NO_BOUND_S = 7 * 86_400.0
MOST_EPOCHS, SHORTEST_EPOCH_S = 10**6, 1e-6


def scenario_of(state: State, past: Digest, from_s: float, to_s: float) -> tuple[Scenario, list[str]]:
    """The scenario for a period of history, and sentences for the user on what it holds and what it leaves out."""
    asked = [each for each in past.requests if from_s <= each.arrival_s < to_s and not each.trial]
    updates = updates_of(past.legs, asked)
    sizes = {leg.update: leg.samples for leg in past.legs if leg.result == "finished"}
    classes, hardware = _classes(state, past)
    known = {name for name, own in state.profiles.items() if not own.keys().isdisjoint(hardware.values())}
    trained = [each for each in asked if each.update in sizes and each.end_s is not None and each.profile in known]
    if not trained:
        raise TaclError(f"no request since {clock(from_s)} has been trained to its end; try an earlier --since")
    trained.sort(key=lambda each: each.arrival_s)
    by_profile = defaultdict(list)
    for each in trained:
        by_profile[each.profile].append(each)
    profiles = [
        row
        for name, own in by_profile.items()
        for workers in classes.values()
        for row in _profiles(state, name, own, workers, hardware[workers.name])
    ]
    # A class that ran none of them has no profile, and could run nothing.
    classes = {name: row for name, row in classes.items() if any(each.worker_class == name for each in profiles)}
    start_s = trained[0].arrival_s
    tariff = between(past.tariff, start_s, max(_due_s(each) for each in trained))
    tariff = Tariff((0.0, *(round(each - start_s, 3) for each in tariff.starts_s[1:])), tariff.prices)
    ran_on = [each for name in by_profile for own in state.profiles[name].values() for each in own]
    handover_s = median([each.handover_s for each in ran_on if each.handover_s is not None] or [state.costs.handover_s])
    settings = ScenarioSettings(
        handover_s=round(handover_s, 3),
        energy_price=tariff.prices[0],
        miss_cost=state.costs.miss_cost,
        late_cost_per_hour=state.costs.late_cost_per_hour,
    )
    requests = {row.id: row for row in _requests(trained, sizes, start_s)}
    by_way = {(row.profile, row.worker_class, row.power_limit_w): row for row in profiles}
    ids = {each.update for each in trained}
    energy = sum((update.energy for update in updates if update.id in ids), Energy())
    workers = sum(row.count for row in classes.values())
    notes = [
        f"Wrote {counted(len(requests), 'request')} and {counted(workers, 'worker')}. Time 0 is {clock(start_s)}.",
        f"As they really ran, {sum(each.late for each in trained):,} were late, and the energy was {energy}.",
    ]
    if any(row.boot_s is not None for row in classes.values()):
        paid = show_amount(sum(each.rent for each in past.rentals if from_s <= each.start_s < to_s), currency_of(state))
        notes.append(f"The pools' rent was {paid}. The simulator's other policies run under an autoscaler.")
    if any(row.boot_s is None for row in classes.values()):
        notes.append("Standing workers' watts are above idle, so their idle_watts is 0.")
    if left := len(asked) - len(trained):
        notes.append(f"Left out: {counted(left, 'request')} that did not train to the end.")
    if unbounded := sum(each.due_s is None for each in trained):
        notes.append(f"Given a bound of a week: {counted(unbounded, 'request')} with none.")
    if whole := sorted({each.model for each in trained if each.epochs is None}):
        notes.append(f"Given one epoch, as they run whole: {', '.join(whole[:8])}{' and more' * (len(whole) > 8)}.")
    if len({key[:2] for key in by_way}) < len(by_profile) * len(classes):
        notes.append("A model has a profile only for the classes that it has run on.")
    return Scenario("export", settings, classes, by_way, requests, tariff), notes


def _classes(state: State, past: Digest) -> tuple[dict[str, ClassRow], dict[str, str]]:
    """A class for each kind of standing worker and each pool, named as a scenario allows, and each one's hardware."""
    awake_w = {each.hardware.name: each.example.awake_watts for each in state.classes.values()}
    found = [
        (name, ClassRow(name="any", count=peak.workers, memory_gb=peak.hardware.memory_gb), name)
        for name, peak in sorted(past.pool.items())
    ]
    for workers in state.classes.values():
        if workers.pool and workers.hardware.memory_gb < LARGEST:  # One of its workers has joined.
            pool = state.pools[workers.pool]
            row = ClassRow(
                name="any",
                count=pool.policy.most,
                memory_gb=workers.hardware.memory_gb,
                idle_watts=pool.policy.idle_watts,
                boot_s=round(pool.expected_boot_s, 3),
                hourly_price=pool.policy.hourly_price,
            )
            found.append((workers.pool, row, workers.hardware.name))
    classes, hardware_of = dict[str, ClassRow](), dict[str, str]()
    for number, (name, row, hardware) in enumerate(found, 1):
        plain = re.sub(r"[^A-Za-z0-9_.-]+", "-", name).strip("_.-")[:100] or "class"
        plain += f".{number}" * (plain in classes or (plain != name and plain in past.pool))
        if row.count:
            classes[plain] = replace(row, name=plain, awake_watts=awake_w.get(hardware, 0.0))
            hardware_of[plain] = hardware
    return classes, hardware_of


def _profiles(
    state: State, name: str, requests: list[RequestRecord], workers: ClassRow, hardware: str
) -> Iterator[ProfileRow]:
    """The rows of profiles.csv for a model on a class. Start-up time and old samples go into an epoch's fixed time."""
    epochs, old_samples = fmean(map(_epochs, requests)), fmean(each.old_samples for each in requests)
    most_samples = max(each.samples + each.old_samples for each in requests)
    for profile in state.profiles[name].get(hardware, ()):
        # A profile is of the trainer's own epochs, however many a scenario can have.
        scale = fmean((each.epochs or 1) / _epochs(each) for each in requests)
        fixed_s = scale * profile.epoch_s.at(old_samples) + profile.startup_s / epochs
        yield ProfileRow(
            profile=_plain(name),
            worker_class=workers.name,
            power_limit_w=profile.power_limit_w,
            seconds_per_sample=_figure(scale * profile.epoch_s.per_sample),
            seconds_per_epoch=_figure(max(fixed_s, SHORTEST_EPOCH_S)),
            watts=workers.idle_watts + max(_figure(profile.watts), workers.awake_watts),
            load=None if profile.load is None else _figure(max(profile.load, 0.01)),
            memory_gb=min(_figure(profile.memory_gb.at(most_samples)), workers.memory_gb),
        )


def _requests(trained: list[RequestRecord], sizes: dict[str, float], start_s: float) -> Iterator[RequestRow]:
    """The rows of requests.csv. Merged requests share their update's real samples in proportion to their estimates."""
    guessed, old, numbers = defaultdict[str, float](float), dict[str, float](), Counter[str]()
    for each in trained:
        guessed[each.update] += each.samples or 1.0
        old.setdefault(each.update, each.old_samples)
    for each in trained:
        numbers[model := _plain(each.model)] += 1
        own = None if each.penalty == Penalty() else each.penalty
        yield RequestRow(
            id=f"{model}-{numbers[model]}",
            model="" if each.alone else model,
            profile=_plain(each.profile),
            arrival_s=round(each.arrival_s - start_s, 3),
            samples=_figure(
                max(sizes[each.update] - old[each.update], 0.0) * (each.samples or 1.0) / guessed[each.update]
            ),
            epochs=_epochs(each),
            bound_s=round(_due_s(each) - each.arrival_s, 3),
            weight=each.weight,
            workers=each.workers,
            penalty=own.kind if own else None,
            penalty_eta=own.eta if own else None,
            penalty_scale_s=own.scale_s if own else None,
        )


def _plain(name: str) -> str:
    """A name that is safe in a table. A model's is so already, but a request may give any text as its profile."""
    return name if re.fullmatch(r"[A-Za-z0-9][\w.-]{0,99}", name) else f"x{name.encode().hex()[:150]}"


def _due_s(request: RequestRecord) -> float:
    return request.arrival_s + NO_BOUND_S if request.due_s is None else request.due_s


def _epochs(request: RequestRecord) -> int:
    return min(request.epochs or 1, MOST_EPOCHS)


def _figure(value: float) -> float:
    return float(f"{value:.6g}")
