"""A quick share of benchmarks/chaos.py, and proof that its audit can fail."""

import hashlib

from chaos import audit, storm
from tacl.store import Store
from tacl.store.records import Version


def test_one_fault_of_each_kind_loses_doubles_and_corrupts_nothing(redis_program, tmp_path):
    verdict = storm.run(redis_program, tmp_path, faults=12, seed=0)
    assert verdict.problems == [] and len(verdict.faults) == 12 and verdict.facts["reads of current"]


def test_the_audit_finds_what_is_lost_doubled_or_corrupt(tmp_path):
    def publish(model, rows, *requests, checked=None):
        store = Store(str(tmp_path / "models")).model(model)
        last = store.last()
        number = last.number + 1 if last else 1
        (folder := tmp_path / f"models/{model}/outputs/{number}").mkdir(parents=True)
        (folder / "rows").write_bytes(rows)
        (folder / "sum").write_text(hashlib.md5(checked or rows).hexdigest())
        facts = {"update": f"u{number}", "parent": number - 1 or None, "requests": requests}
        store.commit(last, Version(version=number, folder=f"outputs/{number}", **facts))
        store.update_links()

    publish("files", b"a\na\n")
    publish("lines", b"c", checked=b"c\n")
    publish("asked", b"", "twice")
    publish("asked", b"", "twice")
    assert list(audit.faults_in_store(tmp_path, {"files": ["a", "b"]}, ["twice", "never"])) == [
        "files: version 1 has not learnt what its record says",
        "files: 1 rows were never learnt, such as b",
        "files: 1 rows are doubled or torn, such as a",
        "lines: version 1 is not whole",
        "asked: request twice is in 2 versions",
        "request never was acknowledged, and is in no version",
    ]
