"""The `[worker]` table: what this machine offers."""

from tacl.config.section import Section


class WorkerConfig(Section, frozen=True, kw_only=True):
    # The start of its workers' names. None: the host's name.
    name: str | None = None
