"""Updates past and present, laid out for a terminal."""

from collections.abc import Iterator
from textwrap import indent

from tacl.core.units import show_amount, show_duration, show_energy, show_moment
from tacl.views.alternatives import label
from tacl.views.explain import Explanation
from tacl.views.history.records import LegRecord
from tacl.views.history.updates import UpdateRecord
from tacl_ops.operate.text import UNKNOWN, Toned, clock, counted, first_line, paint, table, toned

SHOWN_LEGS, SHOWN_WAYS = 30, 12


def history_text(updates: list[UpdateRecord]) -> str:
    header = "Requested", "Model", "Update", "State", "Took", "Bound", "Energy", "Notes"
    return table(header, map(_history_row, updates), right=["Took", "Bound"])


def _history_row(update: UpdateRecord) -> list[str | Toned]:
    state = toned(update.status)._replace(text=update.status + f" v{update.version}" * bool(update.version))
    took = UNKNOWN if update.end_s is None else show_duration(update.end_s - update.arrival_s)
    notes = [
        "late" * update.late,
        update.cause,
        f"{len(update.requests):,} requests merged" * (len(update.requests) > 1),
        f"{counted(update.legs, 'leg')} on {', '.join(update.hardware)}" * bool(update.legs),
        first_line(update.reason),
    ]
    return [
        clock(update.arrival_s),
        update.model,
        update.id,
        state,
        Toned(took, "red" if update.late else None),
        "none" if update.due_s is None else show_duration(update.due_s - update.arrival_s),
        str(update.energy) if update.energy.total_j else UNKNOWN,
        "; ".join(filter(None, notes)),
    ]


def explanation_text(told: Explanation) -> str:
    return "\n\n".join(_parts(told))


def _parts(told: Explanation) -> Iterator[str]:
    first, now_s = told.requests[0], told.at_s
    asked = f"Requested {show_moment(first.arrival_s, now_s)}" + f" ({first.cause})" * bool(first.cause)
    asked += (
        ", with no bound"
        if first.due_s is None
        else f", with a bound of {show_duration(first.due_s - first.arrival_s)}"
    )
    asked += f". It serves {len(told.requests):,} requests, merged" * (len(told.requests) > 1)
    title = paint(f"Update {told.update} of {told.model}", bold=True)
    yield f"{title}\n{paint(asked)}.\n{paint(told.summary, 'red' if told.is_late else None)}"
    if told.error:
        yield paint(indent(told.error, "    "), "yellow")
    rows = [_leg_row(leg, now_s) for leg in told.legs[-SHOWN_LEGS:]]
    for leg in told.planned:
        start, takes = show_moment(max(leg.start_s, now_s), now_s), show_duration(leg.end_s - leg.start_s)
        epochs = f"{leg.epochs:,}" if first.epochs else "whole"
        rows.append([start, takes, epochs, "planned", label(leg.worker_class, leg.power_limit_w), UNKNOWN])
    if rows:
        yield table(("Leg from", "Time", "Epochs", "State", "Where", "Energy"), rows, right=["Time", "Epochs"])
    if told.rent:
        yield f"Rent: {show_amount(told.rent, told.currency)}, its share of its workers' time, their start included."
    if whys := dict.fromkeys((label(leg.hardware, leg.power_limit_w), leg.why) for leg in told.legs[-SHOWN_LEGS:]):
        yield paint("\n".join(f"Why {where}: {why}." for where, why in whys))
    ways = [
        (
            label(way.worker_class, way.power_limit_w),
            show_duration(way.run_s),
            show_energy(way.energy_j),
            f"about {show_amount(way.rent, told.currency)} of rent" if way.rent else f"{way.idle_workers:,} idle",
        )
        if way.run_s is not None and way.energy_j is not None
        else (label(way.worker_class, way.power_limit_w), UNKNOWN, UNKNOWN, "not measured yet")
        for way in told.ways
    ]
    ways += [(name, UNKNOWN, UNKNOWN, why) for name, why in told.obstacles.items()]
    if ways:
        yield table(
            ("All of it on", "Time", "Estimated energy", "Now"), ways[:SHOWN_WAYS], right=["Time", "Estimated energy"]
        )
    if told.looser_bounds:
        yield paint(
            "\n".join(
                f"A bound of {show_duration(each.within_s)} would save about {each.share:.0%} "
                f"of the {each.what}: {each.how}."
                for each in told.looser_bounds
            )
        )
    elif told.due_s is not None and any(way.measured for way in told.ways):
        yield "A looser bound would save nothing that the profiles show."


def _leg_row(leg: LegRecord, now_s: float) -> list[str | Toned]:
    return [
        show_moment(leg.start_s, now_s),
        show_duration(leg.end_s - leg.start_s),
        f"{leg.last_epoch - leg.first_epoch:,} of {leg.epochs:,}" if leg.epochs else "whole",
        toned("handed over" if leg.result == "paused" else leg.result.replace("_", " ")),
        label(", ".join(leg.workers), leg.power_limit_w) + ", packed" * leg.packed,
        str(leg.energy) if leg.energy.total_j else UNKNOWN,
    ]
