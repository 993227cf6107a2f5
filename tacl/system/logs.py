"""Sets up structlog, with readable text on a terminal and JSON elsewhere."""

import os
import sys
from contextlib import suppress
from typing import TextIO, cast

import structlog

from tacl.errors import TaclError


class _Lossy:
    """A stream that drops what it cannot write, as on a full disk, so that logging never stops a daemon."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> None:
        with suppress(OSError):
            self._stream.write(text)

    def flush(self) -> None:
        with suppress(OSError):
            self._stream.flush()


def configure(part: str) -> None:
    """Set up logging for this process. TACL_LOG_FORMAT (text or json) and TACL_LOG_LEVEL override the defaults."""
    text = os.environ.get("TACL_LOG_FORMAT", "text" if sys.stderr.isatty() else "json") == "text"
    level = os.environ.get("TACL_LOG_LEVEL", "info").lower()
    if level not in ("debug", "info", "warning", "error"):
        raise TaclError(f"TACL_LOG_LEVEL is {level!r}; it must be debug, info, warning or error")

    def add_part(_logger: object, _level: str, line: structlog.typing.EventDict) -> structlog.typing.EventDict:
        line.setdefault("part", part)
        return line

    # A plain traceback shows no local variables, and so no secret.
    console = structlog.dev.ConsoleRenderer(
        colors=sys.stderr.isatty(), pad_event_to=22, exception_formatter=structlog.dev.plain_traceback
    )

    def render_text(logger: object, level: str, line: structlog.typing.EventDict) -> str:
        """Render a log line, with any multi-line value, such as a trainer's output, indented beneath it."""
        blocks = [line.pop(key) for key, value in list(line.items()) if key != "event" and "\n" in str(value)]
        rows = (f"    {row}" for block in blocks for row in str(block).splitlines())
        return "\n".join([console(logger, level, line), *rows])

    steps: list[structlog.typing.Processor] = [structlog.processors.add_log_level]
    if text:
        steps += [structlog.processors.TimeStamper("%H:%M:%S", utc=False), render_text]
    else:
        steps += [add_part, structlog.processors.TimeStamper("iso"), structlog.processors.format_exc_info]
        steps += [structlog.processors.JSONRenderer()]
    structlog.configure(
        steps,
        wrapper_class=structlog.make_filtering_bound_logger(level),
        cache_logger_on_first_use=True,
        logger_factory=structlog.WriteLoggerFactory(cast(TextIO, _Lossy(sys.stderr))),
    )
