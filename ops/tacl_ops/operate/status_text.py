"""A status, laid out for a terminal."""

from collections.abc import Iterator
from textwrap import indent

from tacl.core.units import show_amount, show_duration, show_energy, show_moment, show_power
from tacl.views.conditions import LEVELS
from tacl.views.pools import PoolView
from tacl.views.scheduler import ClassView, UpdateView
from tacl.views.status import ModelStatus, Status
from tacl_ops.operate.text import UNKNOWN, Toned, paint, table

SHOWN_UPDATES, SHOWN_TROUBLES = 20, 10
COLOURS = {"error": "red", "warning": "yellow", "notice": "yellow", "good": "green"}


def status_text(status: Status, *, cropped: bool = False) -> str:
    """The text of `tacl status`. tacl's own problems come last, or first on a screen that is `cropped` below."""
    problems = [paint(problem, "red") for problem in status.problems] + [paint(each) for each in status.starting]
    return "\n\n".join([*problems, *_parts(status)] if cropped else [*_parts(status), *problems])


def _parts(status: Status) -> Iterator[str]:
    now_s, models = status.at_s, sorted(status.models.items(), key=lambda item: not item[1].needs_attention)
    header = ["Model", "State", "Live", "Open", "Missed", "Energy", "New data"]
    pools = [each.pool for each in status.classes if each.pool]
    rows = [_model_row(name, model, now_s) for name, model in models]
    if any(pool.hourly_price or pool.rent for pool in pools):
        header.insert(-1, "Rent")
        for row, (_, model) in zip(rows, models, strict=True):
            own = model.requests
            row.insert(-1, show_amount(own.tally.rent + own.trials.rent, pools[0].currency) if own else UNKNOWN)
    yield table(header, rows, right=["Open", "Rent"])
    if shown := status.updates[:SHOWN_UPDATES]:
        listed = table(("Update", "Model", "Ends", "Bound", "State"), (_update_row(each, now_s) for each in shown))
        more = sum(model.requests.open_requests for _, model in models if model.requests)
        more -= sum(each.requests for each in shown)
        yield listed + f"\nand {more:,} less urgent requests" * (more > 0)
    if classes := [each for each in status.classes if each.workers]:
        header_right = ["Busy", "Utilisation", "Above idle"]
        yield table(("Workers", *header_right), map(_class_row, classes), right=header_right)
    if pools:
        figures = "Up", "Start-up", "Time up", "Rent", "Idle energy"
        yield table(("Pool", *figures), map(_pool_row, pools), right=figures)
    for pool in (each for each in pools if each.trouble):
        again = f"; it may be tried again {show_moment(pool.retry_s, now_s)}" if pool.retry_s else ""
        yield paint(f"Pool {pool.name} {pool.trouble}{again * ((pool.retry_s or 0) > now_s)}", "yellow")
    # One problem already names all the unwatched models, and each pool has told of its own trouble.
    told = "unwatched", "check pool"
    troubles = [(name, each) for name, model in models for each in model.troubles if each.condition not in told]
    shown_troubles = troubles if len(models) == 1 else troubles[:SHOWN_TROUBLES]
    yield from (paint(f"{name}: {indent(each.detail, '    ').strip()}", "yellow") for name, each in shown_troubles)
    if rest := troubles[len(shown_troubles) :]:
        yield f'and {len(rest):,} more; "tacl status {rest[0][0]}" shows the next model\'s'
    if status.page_url:
        yield paint(f"Status page: {status.page_url}")


def _class_row(view: ClassView) -> list[str]:
    busy = f"{view.busy:,} of {view.workers:,}" + f", {view.reserved:,} reserved" * (view.reserved > 0)
    busy += f", {view.packed:,} legs packed" * (view.packed > 0)
    used = UNKNOWN if view.utilisation is None else f"{view.utilisation:.0%}"
    return [view.name, busy, used, UNKNOWN if view.watts is None else show_power(view.watts)]


def _pool_row(view: PoolView) -> list[str]:
    return [
        view.name,
        f"{view.up:,} of {view.most:,}" + f", {view.starting:,} starting" * (view.starting > 0),
        UNKNOWN if view.boot_s is None else show_duration(view.boot_s),
        show_duration(view.up_s),
        show_amount(view.rent, view.currency) if view.hourly_price or view.rent else UNKNOWN,
        f"{show_energy(view.idle_j)} estimated" if view.idle_j else UNKNOWN,
    ]


def _model_row(name: str, model: ModelStatus, now_s: float) -> list[str | Toned]:
    live = f"v{model.live.version}, {show_moment(min(model.live.since_s, now_s), now_s)}" if model.live else "none"
    live += " by rollback" * bool(model.live and model.live.restored)
    counts = [UNKNOWN] * 3
    if own := model.requests:
        energy = str(own.tally.energy) if own.tally.energy.total_j else UNKNOWN
        counts = [f"{own.open_requests:,}", f"{own.tally.missed:,} of {own.tally.requests:,}", energy]
    state = Toned(", ".join(model.conditions), COLOURS.get(LEVELS[model.condition]))
    return [name, state, live, *counts, model.new_data or UNKNOWN]


def _update_row(update: UpdateView, now_s: float) -> list[str | Toned]:
    doing = update.doing
    if not update.worker and update.start_s and update.start_s > now_s:
        doing += f"; starts {show_moment(update.start_s, now_s)}"
    ends = UNKNOWN if update.end_s is None else show_moment(max(update.end_s, now_s), now_s)
    ends = f"{show_duration(update.overdue_s)} overdue" if update.overdue_s else ends
    bound = Toned("none", None)
    if update.due_s is not None:
        colour = "red" if update.due_s < now_s else "yellow" if update.will_be_late else None
        bound = Toned(show_moment(update.due_s, now_s), colour)
    return [update.id, update.model, ends, bound, doing]
