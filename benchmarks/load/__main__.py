"""The scheduler under load on a real redis-server, beside Celery and Dramatiq on the same one.

Usage: python benchmarks/load [--fsync always|everysec] [--minutes M] [reports|fleet|latency|throughput|memory ...]
"""

import argparse
import os
import time
from statistics import median

import roles
from rig import Rig

from tacl.bus import Bus
from tacl.bus.log import Log, in_order
from tacl.bus.messages import message, new_id
from tacl.core.domain import Energy
from tacl.core.events import EpochDone, Requested

SIDES = ("tacl", "dramatiq", "celery")


def request(bus: Bus, model: str, count: int = 1, **fields: object) -> list[str]:
    """Requests that stand alone, so that none is saved by merging."""
    ids = [new_id() for _ in range(count)]
    for first in range(0, count, 500):
        bus.append(*(message(Requested(id_, model, 1000, alone=True, **fields)) for id_ in ids[first : first + 500]))
    return ids


def caught_up(rig: Rig) -> None:
    last = rig.redis.xrevrange("{tacl}:log", count=1)[0][0].decode()
    while in_order(Log(rig.bus.connection).position()) < in_order(last):
        time.sleep(0.01)


def reports(rig: Rig, count: int = 300_000, legs: int = 1000) -> None:
    """Reports of running legs, each a new epoch, written as fast as one process can."""
    scheduler = rig.start_tacl(legs, epoch_s=86_400)
    request(rig.bus, "long", legs)
    attempts = rig.until(lambda: len(found := rig.attempts()) == legs and found)
    began_s, cpu_s = time.monotonic(), sum(scheduler.cpu_times()[:2])
    for epoch in range(1, count // legs + 1):
        rig.bus.append(*(message(EpochDone(attempt, epoch, 1.0, Energy(100.0 * epoch))) for attempt in attempts))
    caught_up(rig)
    took_s, cpu_s = time.monotonic() - began_s, sum(scheduler.cpu_times()[:2]) - cpu_s
    rig.until(lambda: rig.view().models["long"].tally.epochs == count)
    print(f"epoch reports: {count / took_s:,.0f} a second ({1e6 * cpu_s / count:.0f} µs of the scheduler's CPU each)")


def fleet(rig: Rig, workers: int = 10_000) -> None:
    """Every worker is kept busy with updates of 20 epochs of 10 s, so that 50 end and 50 start each second."""
    scheduler = rig.start_tacl(workers, epoch_s=10)
    asked, peak, busy, began_s = 0, 0, [], time.monotonic()
    while (spent_s := time.monotonic() - began_s) < 60 * rig.minutes + 60:
        view = rig.view()
        ended = sum(view.models["short"].tally.outcomes.values())
        # The first minute fills the pool.
        more = max(round(min(spent_s / 50, 1.0) * workers * 1.02) - (asked - ended), 0)
        asked += len(request(rig.bus, "short", more))
        peak = max(peak, scheduler.memory_info().rss)
        if spent_s >= 60:
            busy.append(sum(each.busy for each in view.classes))
        time.sleep(1)
    tally = rig.view().models["short"].tally
    print(f"fleet: {median(busy):,.0f} of {workers:,} workers busy (median) for {rig.minutes:g} minutes")
    print(f"  {tally.outcomes} and {tally.epochs:,} epochs; {tally.missed} late, {tally.failed_attempts} attempts lost")
    print(f"  the scheduler's peak: {peak / 1e6:,.0f} MB; {sum(scheduler.cpu_times()[:2]) / spent_s:.0%} of a core")


def latency(rig: Rig, count: int = 200) -> None:
    """One request at a time on an idle pool, from the call until the task begins in the worker."""
    for side in SIDES:
        send = _start(rig, side)
        waits_s = []
        for number in range(count + 10):
            time.sleep(0.05 + number % 7 / 100)
            began_s = time.time()
            send()
            waits_s.append(float(rig.redis.blpop([roles.STARTS], 60)[1]) - began_s)
        print(f"request to start, {side}: median {1000 * median(waits_s[10:]):.1f} ms")
        rig.clear()


def throughput(rig: Rig, count: int = 10_000) -> None:
    """Each is sent by a call of its own. tacl's count when their outcomes are in, the others' when they have run."""
    for side in SIDES:
        send = _start(rig, side)
        send()
        rig.redis.blpop([roles.STARTS], 60)
        began_s = time.monotonic()
        sent = [send() for _ in range(count)]
        rig.until(lambda: rig.redis.llen(roles.STARTS) >= count)
        while side == "tacl" and sent:
            ended = rig.bus.outcomes(ids := [id_ for [id_] in sent])
            sent = [[id_] for id_ in ids if id_ not in ended]
        print(f"no-op requests, {side}: {count / (time.monotonic() - began_s):,.0f} a second")
        rig.clear()


def memory(rig: Rig, entries: int = 2_000_000) -> None:
    """Updates of 20 instant epochs, 24 entries each. Then kill -9, with as much log to replay as there can be."""
    scheduler = rig.start_tacl(100, epoch_s=0, note_starts=False)
    done, peaks = 0, [0, 0]
    while done < entries or rig.redis.xlen("{tacl}:log") < 90_000:
        ids = request(rig.bus, "short", 100)
        rig.until(lambda ids=ids: len(rig.bus.outcomes(ids)) == len(ids))
        done += 24 * len(ids)
        peaks = list(map(max, peaks, (scheduler.memory_info().rss, rig.redis.info("memory")["used_memory"])))
        if done % 250_000 < 24 * len(ids):
            print(f"up to {done:>9,} entries: scheduler {peaks[0] / 1e6:.0f} MB, Redis {peaks[1] / 1e6:.0f} MB at most")
            peaks = [0, 0]
    scheduler.kill()
    rig.redis.delete("{tacl}:leader")  # Waiting for the lease is measured with failover.
    began_s = time.monotonic()
    rig.start("scheduler")
    ids = request(rig.bus, "short")
    rig.until(lambda: rig.bus.outcomes(ids))
    print(f"restart until the next request is done: {time.monotonic() - began_s:.1f} s")


def _start(rig: Rig, side: str):
    if side == "tacl":
        rig.start_tacl(rig.slots, epoch_s=0)
        return lambda: request(rig.bus, "noop")
    os.environ["LOAD_REDIS"] = rig.url
    rig.start(side, rig.slots)
    return roles.sender(side)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (reports, latency, throughput, memory, fleet)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--fsync", default="everysec")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--slots", type=int, default=16, help="workers, processes or threads on each side")
    args = parser.parse_args()
    with Rig(args.fsync, args.minutes, args.slots) as shared:
        for name in args.parts:
            parts[name](shared)
            shared.clear()
