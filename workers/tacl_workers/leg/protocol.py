"""The worker's side of the line protocol: two named pipes, which reach a trainer through any wrapper."""

import os
import re
from contextlib import suppress
from pathlib import Path

from tacl_workers.leg.machine import LegFailed, TrainerSaid

LONGEST_LINE_BYTES = 200


def parse(attempt: str, line: bytes) -> TrainerSaid | LegFailed:
    if len(line) <= LONGEST_LINE_BYTES:
        match line.split():
            case [b"start"]:
                return TrainerSaid(attempt, "start")
            case [b"saved"]:
                return TrainerSaid(attempt, "saved")
            case [b"done"]:
                return TrainerSaid(attempt, "done")
            case [b"epoch", number] if re.fullmatch(rb"\d{1,10}", number):
                return TrainerSaid(attempt, "epoch", int(number))
    shown = line[:60].decode(errors="replace")
    return LegFailed(
        attempt, f'the trainer wrote {shown!r} to TACL_REPORTS; it takes "start", "epoch N", "saved" or "done"'
    )


class Pipes:
    """The worker keeps both pipes open at both ends, so a trainer never blocks on opening or closing them."""

    def __init__(self, reports: Path, answers: Path) -> None:
        for path in (reports, answers):
            os.mkfifo(path, 0o600)
        self._reports, self._answers = (os.open(path, os.O_RDWR | os.O_NONBLOCK) for path in (reports, answers))
        self._partial = b""

    def fileno(self) -> int:
        return self._reports

    def lines(self) -> list[bytes]:
        """The complete lines that have arrived. An overlong line is returned unfinished, so that it can be refused."""
        with suppress(BlockingIOError):
            self._partial += os.read(self._reports, 65536)
        *lines, self._partial = self._partial.split(b"\n")
        if len(self._partial) > LONGEST_LINE_BYTES:
            lines, self._partial = [*lines, self._partial], b""
        return [line for line in lines if line.strip()]

    def answer(self, word: str) -> None:
        with suppress(BlockingIOError):  # The trainer reads no answers.
            os.write(self._answers, word.encode() + b"\n")

    def close(self) -> None:
        os.close(self._reports)
        os.close(self._answers)
