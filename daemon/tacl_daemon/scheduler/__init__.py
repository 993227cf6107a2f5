"""The scheduler daemon: it waits for the lease, leads while it can, and starts afresh from the log after trouble."""

import threading
from contextlib import closing, suppress

import structlog

from tacl.bus import Bus, safety
from tacl.bus.leader import Deposed, Lease
from tacl.bus.log import Log
from tacl.config import Config, locate
from tacl.errors import Unreachable
from tacl_daemon.metrics import Metrics
from tacl_daemon.scheduler import compiler
from tacl_daemon.scheduler.leadership import Leadership
from tacl_daemon.scheduler.live_config import LiveConfig
from tacl_daemon.scheduler.recovery import Recovery
from tacl_daemon.scheduler.store_tasks import StoreTasks
from tacl_daemon.web import Site
from tacl_daemon.web.backend import Backend

RETRY_S = 0.25

log = structlog.get_logger()


def run(config: Config, stop: threading.Event) -> None:
    """Return when `stop` is set. A wrong config or an unfit Redis raises TaclError, at the start only."""
    bus = Bus.of(config)
    safety.require(bus.connection)
    live_config, metrics = LiveConfig(config, bus.now_s()), Metrics()
    backend = Backend(lambda: live_config.config, bus)
    with closing(Site(metrics.exposition, config.scheduler.hosts, backend)) as site:
        files = config.scheduler.certificate, config.scheduler.private_key
        site.open(config.scheduler.listen, *(file and locate(file, config.path.parent) for file in files))
        _serve(bus, live_config, metrics, site, stop)


def _serve(bus: Bus, live_config: LiveConfig, metrics: Metrics, site: Site, stop: threading.Event) -> None:
    config = live_config.config
    store_tasks, source = StoreTasks(config, bus), Log(bus.connection)
    threading.Thread(target=live_config.follow, args=(stop, store_tasks.releases.reconfigure), daemon=True).start()
    compiler.start()
    recovery = Recovery(source)
    said, lease = "", Lease(bus.connection, config.scheduler.lease)
    while not stop.is_set():
        try:
            recovery.note(lease.position)
            # Our last lease may still stand, or have been granted although the answer never reached us.
            lease.resign()
            lease = Lease(bus.connection, live_config.config.scheduler.lease)
            if lease.acquire():
                said = ""
                with lease.kept_alive():
                    safety.warn(bus.connection)
                    recovery.begin(lease, live_config.config)
                    leadership = Leadership(bus, lease, live_config, store_tasks, metrics, site)
                leadership.lead(stop)
            else:
                site.role = "standby"
                recovery.follow()
                if said != (said := "standby"):
                    log.info("waiting for the lease", detail="another scheduler holds it, or did until just now")
        except (Unreachable, Deposed) as trouble:
            site.role = "cut off" if isinstance(trouble, Unreachable) else "standby"
            if said != (said := type(trouble).__name__):
                log.warning("not leading", error=str(trouble))
        stop.wait(RETRY_S)
    store_tasks.close()
    with suppress(Unreachable):
        lease.resign()
