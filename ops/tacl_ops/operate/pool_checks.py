"""The checks of `tacl doctor` for each pool. None of them starts a worker."""

from collections.abc import Iterator
from pathlib import Path

from tacl.config import Config, load
from tacl.errors import TaclError
from tacl_daemon.engines import engine_of
from tacl_daemon.engines.engine import one_line
from tacl_ops.operate.doctor import Check


def examine_pools(path: Path | None) -> Iterator[Check]:
    try:
        config = load(path)
    except TaclError:
        return  # The check of the config has said so.
    for name in config.pools:
        yield from _settings(name, config)
        try:
            yield from (Check(f"pool {name}", "ok", found) for found in engine_of(name, config).check())
        except (TaclError, OSError) as error:
            yield Check(f"pool {name}", "failed", one_line(str(error)))


def _settings(name: str, config: Config) -> Iterator[Check]:
    pool, subject = config.pools[name], f"pool {name}"
    if unknown := [each for each in pool.models or () if each not in config.models]:
        yield Check(subject, "warning", f'there is no model "{unknown[0]}"', 'mend its "models"')
    served = [model for each, model in config.models.items() if pool.models is None or each in pool.models]
    if not any(model.device in ("any", pool.device) and model.workers <= pool.max for model in served):
        detail = f'no model can use its {pool.max:,} workers with device = "{pool.device}"'
        yield Check(subject, "warning", detail, 'mend its "device", "max" or "models"')
    if not config.redis and pool.engine != "command":
        detail = "workers on other machines cannot reach the private Redis"
        yield Check(subject, "warning", detail, 'set "redis" in tacl.toml')
