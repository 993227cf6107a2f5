"""`tacl demo`: the real watcher, scheduler and workers keep a model fresh while its data drifts."""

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
from tacl_ops.local.demo.stage import Stage

TILTS = (0, 10, 20, 30, 40, 50)
PATIENCE_S = 600
ROW = "{:>6}  {:>8}  {:>14}  {:>13}  {:>9}"


def run(stop: threading.Event) -> None:
    if not all(find_spec(name) for name in ("sklearn", "fakeredis", "lupa")):
        raise TaclError(extras.missing("the demo", "demo"))
    console = Console(highlight=False, markup=False)
    console.print("A model reads handwritten digits through a camera that slips more each day.")
    console.print("When a day's pictures arrive, tacl has 30 s to publish a retrained version.\n")
    starting = "Starting the scheduler, the watcher and two workers (the first start compiles the planner)"
    with console.status(starting) as spinner, Stage() as stage:
        _Show(stage, console, spinner, stop).play()


class _Show:
    def __init__(self, stage: Stage, console: Console, spinner: Spinner, stop: threading.Event) -> None:
        self._stage, self._console, self._spinner, self._stop = stage, console, spinner, stop
        self._client = Client(redis=stage.redis_url)

    def play(self) -> None:
        from tacl_ops.local.demo.drift import Camera

        camera, folder, say = Camera(), self._stage.folder, self._console.print
        self._until(lambda status: any(model.data for model in status.models.values()))
        say(ROW.format("Tilt", "Serving", "Never updated", "Kept updated", "Took"), style="bold")
        for day, tilt in enumerate(TILTS, 1):
            self._spinner.update(f"Day {day}: new pictures arrive")
            camera.write(folder / "unseen.csv", tilt, unseen=True)
            camera.write(folder / "data" / f"day-{day}.csv", tilt)
            arrived_s = time.monotonic()
            self._until(partial(_has_published, day))
            took = show_duration(time.monotonic() - arrived_s)
            version, stale, fresh = self._stage.score(day, "unseen.csv")
            say(ROW.format(f"{tilt}°", f"v{version}", f"{stale:.1%}", f"{fresh:.1%}", took))
        requests = self._client.status().models["digits"].requests
        assert requests is not None
        tally = requests.tally
        say(f"\nAccuracy on unseen pictures: {stale:.1%} stale, {fresh:.1%} updated.", style="bold")
        say(f"Bounds met: {tally.requests - tally.missed} of {tally.requests}.")
        say(f"Energy above idle: {tally.energy}.")
        say('\nFor your own model: "tacl init FOLDER", then "tacl up" in it.')

    def _until(self, holds: Callable[[Status], bool]) -> None:
        give_up_s = time.monotonic() + PATIENCE_S
        while not holds(status := self._client.status()):
            for update in status.updates:
                where = f"on {update.worker}" if update.worker else update.why or update.phase
                self._spinner.update(f"Retraining {where}: {update.epochs_done} of {update.epochs} epochs")
            if self._stop.wait(0.1):
                raise TaclError("the demo was stopped")
            failed = any(
                model.requests and "failed" in model.requests.tally.outcomes for model in status.models.values()
            )
            if failed or not self._stage.is_running() or time.monotonic() > give_up_s:
                raise TaclError(f"the demo went wrong. Its last lines:\n{self._stage.last_lines()}")


def _has_published(versions: int, status: Status) -> bool:
    requests = status.models["digits"].requests
    return requests is not None and requests.tally.outcomes.get("published", 0) >= versions
