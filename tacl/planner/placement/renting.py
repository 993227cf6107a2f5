"""Starting and stopping a pool's workers, and when to wait for a spot pool instead."""

from itertools import count, islice

from tacl.core.domain import NEVER
from tacl.core.events import RentProposed, ReturnProposed
from tacl.planner.placement.board import Bank, Board
from tacl.planner.placement.turn import Turn
from tacl.planner.placement.wants import Want

# Work waits for a spot pool until only this share is left of the slack that is due to its remaining epochs.
KEPT_SLACK = 0.7
# Work leaves a dearer pool for a spot pool only once that has had workers for this many times their start-up.
STEADY_BOOTS = 3.0


def open_s(board: Board, bank: Bank, now_s: float) -> float:
    """The earliest that the class can have a worker for a new leg."""
    supply = bank.supply
    if supply is None or bank.vacant or bank.packing:
        return now_s
    if supply.starting:
        # One that is overdue is expected to take a little longer still.
        asked_s = min(supply.starting.values())
        return max(asked_s + supply.boot_s, now_s + (now_s - asked_s - supply.boot_s) / 2, now_s + 1e-3)
    if len(bank.stations) >= supply.capacity:
        return now_s
    return rentable_s(board, bank, now_s) + supply.boot_s


def rentable_s(board: Board, bank: Bank, now_s: float) -> float:
    """A spot pool that has only just come back is often gone again before a move to it has paid."""
    supply = bank.supply
    if supply and supply.policy.spot:
        others = (each for each in board.banks.values() if each.supply and not each.supply.policy.spot)
        if any(each.stations or (each.supply and each.supply.starting) for each in others):
            return max(now_s, supply.grown_s + STEADY_BOOTS * supply.boot_s)
    return now_s


def spot_hope_s(board: Board, want: Want) -> float:
    """Until when a leg that is planned for a pool should wait for a cheaper spot pool that has no worker to give."""
    job, own = want.job, board.banks[want.mode.worker_class].supply
    if own is None or own.policy.spot or job.unknown:
        return -NEVER
    supplies = (board.banks[mode.worker_class].supply for mode in job.modes)
    if not any(each and each.policy.spot and each.policy.hourly_price < own.policy.hourly_price for each in supplies):
        return -NEVER
    all_slack_s = min(job.due_s - job.bounds[0].arrival_s, 86_400.0 + job.fastest_s) - job.fastest_s
    kept_s = KEPT_SLACK * all_slack_s * (1 - job.epochs_done / job.epochs)
    return want.latest_start_s - kept_s - own.boot_s - want.mode.handover_s - want.mode.epoch_s


def adjust(turn: Turn, bank: Bank, needed: int) -> None:
    """Have so many workers of a pool idle or starting, besides those that it always keeps."""
    supply = bank.supply
    assert supply is not None
    busy, spare = len(bank.stations) - len(bank.idle), len(bank.idle) + len(supply.starting)
    wanted = min(max(needed - len(bank.lent), supply.policy.least - busy, 0), max(supply.capacity - busy, 0))
    if wanted > spare:
        if (from_s := rentable_s(turn.board, bank, turn.now_s)) > turn.now_s:
            turn.wake_at(from_s)
            return
        names = (f"{supply.name}-{number}" for number in count(1))
        free = (name for name in names if name not in supply.names and name not in supply.starting)
        for name in list(islice(free, wanted - spare)):
            supply.starting[name] = turn.now_s
            turn.proposals.append(RentProposed(supply.name, name))
    for name in [*reversed(supply.starting), *reversed(bank.idle)][: max(spare - wanted, 0)]:
        if supply.starting.pop(name, None) is None:
            turn.board.remove(bank.idle[name])
        turn.proposals.append(ReturnProposed(name))


def return_drained(turn: Turn, bank: Bank) -> None:
    """A pool's worker that was drained is in a class of its own, and is stopped once its legs have ended."""
    for station in [each for each in bank.idle.values() if each.info.rental]:
        turn.board.remove(station)
        turn.proposals.append(ReturnProposed(station.info.id))
