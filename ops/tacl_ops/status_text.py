"""A status, laid out for a terminal. Users' text is never read as markup."""

from collections.abc import Iterable, Iterator

from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from tacl.domain import Energy
from tacl.status import ModelStatus, Status
from tacl.units import show_duration, show_energy
from tacl.views import UpdateView

SHOWN_UPDATES = 20
UNKNOWN = "-"


def show(status: Status) -> None:
    # Piped output is not wrapped, so that it can be searched.
    console = Console()
    if not console.is_terminal:
        console.width = 400
    for index, part in enumerate(_parts(status)):
        if index:
            console.print()
        console.print(part)


def labelled(energy: Energy) -> str:
    parts = ((energy.measured_j, "measured"), (energy.estimated_j, "estimated"))
    return " + ".join(f"{show_energy(joules)} {label}" for joules, label in parts if joules) or UNKNOWN


def table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> Table:
    laid_out = Table(box=None, pad_edge=False, header_style="bold")
    for name in header:
        laid_out.add_column(name, overflow="fold")
    for row in rows:
        laid_out.add_row(*map(Text, row))
    return laid_out


def _parts(status: Status) -> Iterator[RenderableType]:
    models = (_model_row(name, model, status.at_s) for name, model in status.models.items())
    yield table(["Model", "Live", "New data", "Open", "Missed", "Energy"], models)
    if status.updates:
        rows = (_update_row(update, status.at_s) for update in status.updates[:SHOWN_UPDATES])
        listed = table(["Update", "Model", "State", "Ends", "Bound"], rows)
        if (more := sum(status.phases.values()) - SHOWN_UPDATES) > 0:
            listed.caption = f"and {more:,} less urgent"
        yield listed
    if status.classes:
        yield table(
            ["Workers", "Busy", "Power"],
            (
                [c.name, f"{c.busy} of {c.workers}", UNKNOWN if c.watts is None else f"{c.watts:,.0f} W above idle"]
                for c in status.classes
            ),
        )
    for name, model in status.models.items():
        for trouble in (model.requests.error if model.requests else "", *(model.data.alerts if model.data else ())):
            if trouble:
                yield Text(f"{name}: {trouble}", "yellow")
    for problem in status.problems:
        yield Text(problem, "red")
    if status.metrics_url and not status.problems:
        yield Text(f"Metrics: {status.metrics_url}", "dim")


def _model_row(name: str, model: ModelStatus, now_s: float) -> list[str]:
    live = f"v{model.live.version}, {show_duration(max(now_s - model.live.since_s, 0))} ago" if model.live else "none"
    new = UNKNOWN
    if data := model.data:
        new = str(data.unrequested) if data.unrequested else "none"
        new += f"; {data.unfinished_files:,} being written" if data.unfinished_files else ""
        new += f"; waits for {data.waits_for}" if data.waits_for else ""
    if model.requests is None:
        return [name, live, new, UNKNOWN, UNKNOWN, UNKNOWN]
    tally = model.requests.tally
    missed = f"{tally.missed:,} of {tally.requests:,}"
    return [name, live, new, f"{model.requests.open_requests:,}", missed, labelled(tally.energy)]


def _update_row(update: UpdateView, now_s: float) -> list[str]:
    if update.worker:
        doing = f"training on {update.worker}"
        doing += f", {update.epochs_done} of {update.epochs} epochs" if update.epochs else ""
    elif update.phase == "publishing":
        doing = "publishing"
    else:
        doing = f"waiting: {update.why}"
        doing += f"; starts {_when(update.start_s, now_s)}" if update.start_s and update.start_s > now_s else ""
    ends = UNKNOWN if update.end_s is None else _when(max(update.end_s, now_s), now_s)
    return [update.id, update.model, doing, ends, "none" if update.due_s is None else _when(update.due_s, now_s)]


def _when(at_s: float, now_s: float) -> str:
    return f"in {show_duration(at_s - now_s)}" if at_s >= now_s else f"{show_duration(now_s - at_s)} ago"
