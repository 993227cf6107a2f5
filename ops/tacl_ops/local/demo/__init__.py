"""`tacl demo`: the real watcher, scheduler and a worker keep two models fresh, and a simulation shows the bill."""

import threading
import time
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec

from rich.console import Console
from rich.status import Status as Spinner

from tacl.client import Client
from tacl.core.units import show_duration
from tacl.errors import TaclError
from tacl.system import extras
from tacl.views.status import Status
from tacl_ops.local.demo.project import MODELS, DemoProject

TILTS = (0, 12, 25, 38, 50)
TIMEOUT_S = 600
DAY_ROW = "{:>6}  {:>8}  {:>14}  {:>13}  {:>9}  {}"
BILL_ROW = "{:<30}  {:>5}  {:>10}  {:>14}  {:>6}"


def run(stop: threading.Event) -> None:
    if not all(find_spec(name) for name in ("sklearn", "fakeredis", "lupa")):
        raise TaclError(extras.missing("the demo", "demo"))
    console = Console(highlight=False, markup=False)
    console.print("Two models read handwritten digits through cameras that slip more each day.")
    console.print("When a day's pictures arrive, tacl has 30 s to publish retrained versions.\n")
    starting = "Starting the scheduler, the watcher and a worker (the first start compiles the planner)"
    with console.status(starting) as spinner:
        with DemoProject() as project:
            _Retraining(project, console, spinner, stop).show()
        spinner.update("Simulating a day on rented GPUs")
        _show_bills(console)
    console.print('\nFor your own model: "tacl init FOLDER", then "tacl up" in it.')


class _Retraining:
    """Feeds the project one day's pictures at a time, and prints a row when both models have learnt them."""

    def __init__(self, project: DemoProject, console: Console, spinner: Spinner, stop: threading.Event) -> None:
        self._project, self._console, self._spinner, self._stop = project, console, spinner, stop
        self._client = Client(redis=project.redis_url)

    def show(self) -> None:
        from tacl_ops.local.demo.drift import Camera

        camera, folder, say = Camera(), self._project.folder, self._console.print
        self._wait_until(lambda status: sum(bool(model.data) for model in status.models.values()) == len(MODELS))
        say(DAY_ROW.format("Tilt", "Serving", "Never updated", "Kept updated", "Took", "Trained"), style="bold")
        for day, tilt in enumerate(TILTS, 1):
            self._spinner.update(f"Day {day}: new pictures arrive")
            for model, direction in MODELS.items():
                camera.write(folder / f"unseen-{model}.csv", direction * tilt, unseen=True)
                camera.write(folder / "data" / model / f"day-{day}.csv", direction * tilt)
            arrived_s = time.monotonic()
            how = "packed" if self._wait_until(partial(_has_published, day)) else "in turn"
            took = show_duration(time.monotonic() - arrived_s)
            stale, fresh = self._project.accuracies(day)
            say(DAY_ROW.format(f"{tilt}°", f"v{day}", f"{stale:.1%}", f"{fresh:.1%}", took, how))
        tallies = [model.requests.tally for model in self._client.status().models.values() if model.requests]
        requests, missed = sum(each.requests for each in tallies), sum(each.missed for each in tallies)
        say(f"\nAccuracy on unseen pictures: {stale:.1%} stale, {fresh:.1%} updated.", style="bold")
        say(f"Bounds met: {requests - missed} of {requests}.")
        say(f"Energy above idle: {tallies[0].energy + tallies[1].energy}.")
        say("Packed updates run at the same time on one worker that has room for both.")

    def _wait_until(self, holds: Callable[[Status], bool]) -> bool:
        """Returns whether any update was packed with another meanwhile."""
        give_up_s, was_packed = time.monotonic() + TIMEOUT_S, False
        while not holds(status := self._client.status()):
            for update in status.updates:
                was_packed |= bool(update.packed_with)
                where = f"on {update.worker}" if update.worker else update.why or update.phase
                self._spinner.update(f"Retraining {where}: {update.epochs_done} of {update.epochs} epochs")
            if self._stop.wait(0.1):
                raise TaclError("the demo was stopped")
            failed = any(
                model.requests and "failed" in model.requests.tally.outcomes for model in status.models.values()
            )
            if failed or not self._project.is_running() or time.monotonic() > give_up_s:
                raise TaclError(f"the demo went wrong. Its last lines:\n{self._project.last_lines()}")
        return was_packed


def _has_published(versions: int, status: Status) -> bool:
    return all(
        model.requests and model.requests.tally.outcomes.get("published", 0) >= versions
        for model in status.models.values()
    )


def _show_bills(console: Console) -> None:
    from tacl_ops.local.demo import rented

    console.print(
        f"\nSimulated: the same planner on a day of {rented.UPDATES} short updates, "
        f"with H100s rented at ${rented.H100.hourly_price:g} an hour.\n"
    )
    console.print(BILL_ROW.format("", "Late", "GPU hours", "Most on a GPU", "Bill"), style="bold")
    for bill in rented.bills():
        figures = bill.late, f"{bill.gpu_hours:.1f}", bill.most_on_one_gpu, f"${bill.dollars:,.0f}"
        console.print(BILL_ROW.format(bill.policy, *figures))
