"""The exclusions that are in force for a model, built up from its records. The ledger keeps them."""

from msgspec import Struct
from msgspec.structs import replace

from tacl.sources.patterns import Patterns
from tacl.store import records


class Exclusions(Struct):
    # The exclusions in force, by the number of the record that made each.
    active: dict[int, records.Excluded] = {}
    # Versions that were trained without data whose exclusion has since been undone.
    incomplete: set[int] = set()
    # The number and the id of the last record that made or undid an exclusion.
    changed_at: int = 0
    changed_id: str = ""

    @property
    def paths(self) -> tuple[str, ...]:
        return tuple(path for each in self.active.values() for path in each.paths)

    def learnt_by(self, version: int | None) -> list[int]:
        """The exclusions whose data a version has learnt, itself or through the version that it started from."""
        return [number for number, each in self.active.items() if version in each.versions]

    def rules_out(self, version: int | None) -> bool:
        """Whether no update may start from this version."""
        return version in self.incomplete or bool(self.learnt_by(version))

    def note(self, record: records.Record) -> None:
        if isinstance(change := record.change, records.Excluded | records.Readmitted):
            self.changed_at, self.changed_id = record.number, record.id
        match change:
            case records.Excluded():
                self.active[record.number] = change
            case records.Readmitted():
                self.active.pop(change.exclusion, None)
                self.incomplete.update(change.versions)
            case records.Noticed() if change.moves:
                for number, exclusion in self.active.items():
                    self.active[number] = replace(exclusion, paths=_with_new_names(exclusion.paths, change.moves))


def _with_new_names(paths: tuple[str, ...], moves: tuple[tuple[str, str], ...]) -> tuple[str, ...]:
    """An excluded file stays excluded when it is renamed."""
    excluded = Patterns(paths).match
    return (*paths, *(new for old, new in moves if excluded(old) and not new.startswith("/") and not excluded(new)))
