"""`tacl tune`."""

import sys
from typing import Annotated

import typer

from tacl.errors import TaclError
from tacl_ops.cli.options import AsJson, ConfigPath, Exit, ModelName, duration_s, print_json
from tacl_ops.cli.signals import until_signalled

USUAL_TRIALS = 50


def tune(
    model: ModelName,
    trials: Annotated[
        int | None,
        typer.Option(min=1, max=10_000, help="Trials in all, earlier ones included.", show_default=f"{USUAL_TRIALS}"),
    ] = None,
    duration: Annotated[str | None, typer.Option("--time", help='Stop after this long, such as "2h".')] = None,
    kwh: Annotated[float | None, typer.Option(help="Energy in all, earlier trials included.")] = None,
    parallel: Annotated[
        int | None, typer.Option(min=1, max=10_000, help="Trials at a time.", show_default="one for each worker")
    ] = None,
    on: Annotated[
        str | None, typer.Option(metavar="CLASS", help="Where trials run.", show_default="where the first one did")
    ] = None,
    fresh: Annotated[bool, typer.Option("--fresh", help="Drop the model's last search, and begin a new one.")] = False,
    seed: Annotated[int | None, typer.Option(min=0, max=2**32, help="For a new search.", show_default="random")] = None,
    config: ConfigPath = None,
    as_json: AsJson = False,
) -> None:
    """Search a model's settings on spare capacity, for the best metric or the least energy. Nothing is published.

    Run it again to go on where it stopped. Exits with 1 if no trial reached the goal.
    """
    import math

    from tacl.config import load
    from tacl.views.history.totals import J_PER_KWH
    from tacl_ops.operate.text import printable
    from tacl_ops.tuner import result
    from tacl_ops.tuner.trials import MOST_TRIALS, SearchBudget, Tuner, tune_of
    from tacl_workers.devices import locks

    def say(line: str) -> None:
        print(printable(line), file=sys.stderr, flush=True)

    seconds = duration_s("--time", duration)
    if kwh is not None and not 0 < kwh < math.inf:
        raise TaclError(f"--kwh must be a number above 0, not {kwh}")
    trials = trials or (USUAL_TRIALS if duration is None and kwh is None else None)
    loaded = load(config)
    tune_of(loaded, model)
    loaded.home.mkdir(mode=0o700, exist_ok=True)
    if locks.claim(loaded.home / f"tune-{model}.lock", give_up_s=0) is None:
        raise TaclError(f'"tacl tune {model}" is running already; stop that one first')
    tuner, stop = Tuner(loaded, model, say, fresh=fresh, seed=seed), until_signalled()
    if on is not None:
        tuner.use(on)
    if before := len(tuner.journal.counted()):
        say(f"going on with the search that has {before:,} trials; --fresh begins one on today's data")
    budget = SearchBudget(
        trials or MOST_TRIALS, math.inf if seconds is None else seconds, (kwh or math.inf) * J_PER_KWH
    )
    tuner.run(budget, parallel, stop, lambda entry: say(result.progress(entry, tuner.journal, tuner.goal, trials)))
    if stop.is_set():
        say(f'stopped; trials under way go on, and "tacl tune {model}" takes the search up again')
    found = result.result_of(model, loaded.model(model), tuner.journal, tuner.goal)
    if as_json:
        print_json(found)
    else:
        print(printable(result.summary(found), lines=True))
    if found.best is None:
        raise typer.Exit(Exit.FAILED)
