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
from tacl_daemon.engines.engine import Engine, Job
from tacl_daemon.engines.keeper import Keeper, Wanted
from tacl_daemon.engines.slurm import Slurm

# A start is overdue once it has taken this many times as long as the pool's usually do.
OVERDUE_BOOTS = 1.5


def engine_of(name: str, config: Config) -> Engine:
    """It makes no call yet."""
    kind = config.pools[name].engine
    if kind != "kubernetes":
        return (Slurm if kind == "slurm" else Commands)(name, config)
    if not find_spec("kubernetes"):
        return _Uninstalled(name, config)
    from tacl_daemon.engines.kubernetes import Kubernetes

    return Kubernetes(name, config)


class _Uninstalled(Engine):
    """Kubernetes without its client. The pool shows that as its trouble, and the other pools go on."""

    def jobs(self) -> list[Job]:
        raise TaclError(extras.missing('engine = "kubernetes"', "kubernetes"))

    def start(self, identity: Identity) -> Job:
        return self.jobs()[0]

    def stop(self, job: Job) -> None:
        self.jobs()

    def check(self) -> Iterator[str]:
        return (job.id for job in self.jobs())


class Pools:
    """A keeper for each pool, for one term. Its methods are for the scheduler's thread, and wait for no engine."""

    def __init__(
        self,
        report: Callable[[Event], None],
        confirm: Callable[[], None],
        in_background: Callable[[Callable[[], None]], object],
    ) -> None:
        self._report, self._confirm, self._in_background = report, confirm, in_background
        # By the pool's name, engine and context. One that the config no longer has stays until its jobs are gone.
        self._keepers: dict[tuple[str, str, str | None], Keeper] = {}

    @property
    def problems(self) -> list[str]:
        return [f"pool {name} {keeper.problem}" for (name, *_), keeper in self._keepers.items() if keeper.problem]

    def follow(self, state: State, config: Config, now_s: float) -> None:
        """Call this only with a state that is committed."""
        wanted = defaultdict[str, dict[str, Wanted]](dict)
        for worker, rental in state.rentals.items():
            pool, joined = state.pools[rental.pool], worker in state.workers
            overdue = not joined and now_s - rental.started_s > OVERDUE_BOOTS * pool.expected_boot_s
            wanted[rental.pool][rental.id] = Wanted(worker, joined, overdue)
        current = {(name, pool.engine, pool.context): name for name, pool in config.pools.items()}
        for key, keeper in list(self._keepers.items()):
            if key not in current:
                keeper.want({})
                if keeper.has_nothing_to_stop:
                    self._keepers.pop(key).close()
        for key, name in current.items():
            if key in self._keepers:
                self._keepers[key].engine.reconfigure(config)
                self._keepers[key].want(wanted[name])
            else:
                self._keepers[key] = Keeper(engine_of(name, config), wanted[name], self._report, self._confirm)
                self._in_background(self._keepers[key].run)

    def notices(self, state: State) -> list[Send]:
        """Orders for the workers that their engines are about to preempt, so that their trainers save in time."""
        doomed = (job for keeper in self._keepers.values() for job in keeper.doomed)
        infos = (own.info for job in doomed if (own := state.workers.get(job.worker)) and own.info.rental == job.rental)
        return [Send(info.id, info.session, Leave()) for info in infos]

    def close(self) -> None:
        for keeper in self._keepers.values():
            keeper.close()
