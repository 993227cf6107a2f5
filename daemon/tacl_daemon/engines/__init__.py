"""The engines that start and stop pools' workers. The state's rentals say what should be up."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from importlib.util import find_spec

from tacl.config import Config
from tacl.core.events import Event
from tacl.core.instructions import Leave, Send
from tacl.core.pools import Identity
from tacl.errors import TaclError
from tacl.machine import State
from tacl.system import extras
from tacl_daemon.engines.command import Commands
from tacl_daemon.engines.engine import Engine, EngineJob
from tacl_daemon.engines.reconciler import Reconciler, WantedWorker
from tacl_daemon.engines.slurm import Slurm

# A start is overdue once it has taken this many times as long as the pool's usually do.
OVERDUE_BOOTS = 1.5


def engine_of(name: str, config: Config) -> Engine:
    """The engine of a pool. Making it does not contact the cluster."""
    kind = config.pools[name].engine
    if kind != "kubernetes":
        return (Slurm if kind == "slurm" else Commands)(name, config)
    if not find_spec("kubernetes"):
        return _Uninstalled(name, config)
    from tacl_daemon.engines.kubernetes import Kubernetes

    return Kubernetes(name, config)


class _Uninstalled(Engine):
    """Kubernetes without its client. The pool shows that as its trouble, and the other pools go on."""

    def jobs(self) -> list[EngineJob]:
        raise TaclError(extras.missing('engine = "kubernetes"', "kubernetes"))

    def start(self, identity: Identity) -> EngineJob:
        return self.jobs()[0]

    def stop(self, job: EngineJob) -> None:
        self.jobs()

    def check(self) -> Iterator[str]:
        return (job.id for job in self.jobs())


class Pools:
    """A reconciler for each pool, while this scheduler leads. Its methods are for the main loop; none blocks."""

    def __init__(
        self,
        report: Callable[[Event], None],
        confirm: Callable[[], None],
        in_background: Callable[[Callable[[], None]], object],
    ) -> None:
        self._report, self._confirm, self._in_background = report, confirm, in_background
        # By the pool's name, engine and context. One that the config no longer has stays until its jobs are gone.
        self._reconcilers: dict[tuple[str, str, str | None], Reconciler] = {}

    @property
    def problems(self) -> list[str]:
        return [
            f"pool {name} {reconciler.problem}"
            for (name, *_), reconciler in self._reconcilers.items()
            if reconciler.problem
        ]

    def follow(self, state: State, config: Config, now_s: float) -> None:
        """Tell each reconciler which workers should be up. The state must be committed, since this starts machines."""
        wanted = defaultdict[str, dict[str, WantedWorker]](dict)
        for worker, rental in state.rentals.items():
            pool, joined = state.pools[rental.pool], worker in state.workers
            overdue = not joined and now_s - rental.started_s > OVERDUE_BOOTS * pool.expected_boot_s
            wanted[rental.pool][rental.id] = WantedWorker(worker, joined, overdue)
        current = {(name, pool.engine, pool.context): name for name, pool in config.pools.items()}
        for key, reconciler in list(self._reconcilers.items()):
            if key not in current:
                reconciler.want({})
                if reconciler.has_nothing_to_stop:
                    self._reconcilers.pop(key).close()
        for key, name in current.items():
            if key in self._reconcilers:
                self._reconcilers[key].engine.reconfigure(config)
                self._reconcilers[key].want(wanted[name])
            else:
                self._reconcilers[key] = Reconciler(engine_of(name, config), wanted[name], self._report, self._confirm)
                self._in_background(self._reconcilers[key].run)

    def notices(self, state: State) -> list[Send]:
        """Orders for the workers that their engines are about to preempt, so that their trainers save in time."""
        jobs = (job for reconciler in self._reconcilers.values() for job in reconciler.preempting)
        infos = (own.info for job in jobs if (own := state.workers.get(job.worker)) and own.info.rental == job.rental)
        return [Send(info.id, info.session, Leave()) for info in infos]

    def close(self) -> None:
        for reconciler in self._reconcilers.values():
            reconciler.close()
