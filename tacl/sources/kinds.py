"""The one place that knows which kinds of source there are."""

from tacl.config.data import SourceConfig, Sql
from tacl.errors import TaclError
from tacl.sources.files.source import Files
from tacl.sources.protocol import Source
from tacl.system import extras

_EXTRAS = {"deltalake", "duckdb", "sqlalchemy", "pyarrow"}


def open_source(config: SourceConfig, store: str | None = None) -> Source:
    """Files, Delta or SQL, as the config and the data say. A scan of files skips the store, whose URL is `store`."""
    try:
        if isinstance(config.data, Sql):
            from tacl.sources.tables.sql import SqlTable

            return SqlTable(config, config.data)
        if (files := Files(config, store)).tree.is_delta_table():
            from tacl.sources.tables.delta import DeltaSource

            return DeltaSource(config, files.tree)
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in _EXTRAS:
            raise
        extra = "sql" if isinstance(config.data, Sql) else "delta"
        raise TaclError(extras.missing(f"reading {config.shown}", extra)) from None
    return files


def has_become_table(source: Source) -> bool:
    """Whether a folder of files has become a Delta table since it was opened."""
    try:
        return isinstance(source, Files) and source.locate().is_delta_table()
    except (OSError, TaclError):
        return False
