"""What goes on meanwhile: files arrive, a file of lines grows, a pipeline submits, and a server reads."""

import hashlib
import random
import threading
from itertools import count

from tacl.client import Client
from tacl.errors import Unreachable

MODELS = ("files", "lines", "asked")


def read_whole(folder):
    """A version's rows, or None if they do not match its checksum."""
    try:
        rows, checksum = (folder / "rows").read_bytes(), (folder / "sum").read_text().strip()
    except OSError:
        return None
    return rows.decode().splitlines() if hashlib.md5(rows).hexdigest() == checksum else None


class Users:
    def __init__(self, folder, seed):
        self._folder, self._draw = folder, random.Random(seed)
        self.client = Client(folder / "tacl.toml")
        self.written = {"files": [], "lines": []}
        self.acknowledged, self.unanswered = [], 0
        self.reads, self.bad_reads = 0, []
        self._done_writing, self._done_reading = threading.Event(), threading.Event()
        jobs = (self._serve, self._drop_files, self._append_lines, self._submit)
        self._reader, *self._writers = (threading.Thread(target=job, daemon=True) for job in jobs)
        for thread in (self._reader, *self._writers):
            thread.start()

    def stop_writing(self):
        self._done_writing.set()
        for thread in self._writers:
            thread.join()

    def close(self):
        self.stop_writing()
        self._done_reading.set()
        self._reader.join()

    def _turns(self, mean_s):
        for turn in count():
            yield turn
            if self._done_writing.wait(self._draw.uniform(0, 2 * mean_s)):
                return

    def _rows(self, model, turn):
        rows = [f"{model}-{turn}-{n},{self._draw.random():.4f}" for n in range(self._draw.randint(1, 4))]
        self.written[model] += rows
        return "".join(f"{row}\n" for row in rows)

    def _drop_files(self):
        for turn in self._turns(1.0):
            file = self._folder / f"data/files/{turn}.csv"
            draft = self._draw.choice([file, file.with_name(".draft")])
            draft.write_text("name,value\n" + self._rows("files", turn))
            draft.rename(file)

    def _append_lines(self):
        """Each write ends in the middle of a row."""
        with (self._folder / "data/lines.csv").open("ab", buffering=0) as file:
            file.write(b"name,value\n")
            rest = ""
            for turn in self._turns(0.5):
                text = rest + self._rows("lines", turn)
                cut = len(text) - self._draw.randint(1, 8)
                file.write(text[:cut].encode())
                rest = text[cut:]
            file.write(rest.encode())

    def _submit(self):
        for _ in self._turns(0.5):
            try:
                self.acknowledged.append(self.client.submit("asked"))
            except Unreachable:
                self.unanswered += 1

    def _serve(self):
        seen = set()
        while not self._done_reading.wait(0.05):
            for model in MODELS:
                if (current := self._folder / "models" / model / "current").exists() or model in seen:
                    seen.add(model)
                    self.reads += 1
                    if read_whole(version := current.resolve()) is None:
                        self.bad_reads.append(str(version))
