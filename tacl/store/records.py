"""What the store keeps about a model, as JSON. Every file starts with the format's version."""

import hashlib
import re
from typing import Any, Generic, Literal, TypeVar

import msgspec

from tacl.bus.messages import NewerFormat
from tacl.core.domain import Energy, Value
from tacl.core.provenance import Provenance, Restart
from tacl.errors import TaclError
from tacl.sources.pieces import Piece
from tacl.views.data import Amount, Extent

FORMAT = 2
# A version that was copied from `start_from` has an update id that starts with this.
IMPORTED_PREFIX = "start_from-"

T = TypeVar("T")
Decision = Literal["release", "drop", "ignore"]


class Listing(Value, frozen=True):
    """The key of a file that lists pieces of data, one a line, and their total amount."""

    key: str
    amount: Amount


class Change(Value, frozen=True, tag_field="kind", tag=str.lower, kw_only=True):
    """Base of the kinds of change that a record can hold."""


class Trained(Change, frozen=True, kw_only=True):
    """The result of an update.

    `data` is what it learnt beyond its parent, including that of the rejected holds `joined`.
    """

    update: str
    parent: int | None
    data: Listing | None = None
    joined: tuple[int, ...] = ()
    # The size of each source that the trainer got whole, or that is a table with versions.
    extents: dict[str, Extent] = {}
    requests: tuple[str, ...] = ()
    metrics: dict[str, float] = {}
    # The scores that the gate's command gave it and the live version, which may have none.
    scores: tuple[float, float | None] | None = None
    energy: Energy = Energy()
    # `ModelConfig.recipe_digest` of the settings that it was trained with. Release 0.1 kept none.
    recipe_digest: str | None = None
    # None for a version from `start_from`, or from release 0.1.
    provenance: Provenance | None = None
    restart: Restart | None = None

    @property
    def base(self) -> int | None:
        """The version that its trainer started from."""
        return self.restart.base if self.restart else self.parent

    # By name, the version of each upstream model (`after`) that it was trained with.
    upstream: dict[str, int] = {}


class Version(Trained, frozen=True, kw_only=True):
    """A new version, which is live from this record on. `folder` has its files, relative to the model's folder."""

    version: int
    folder: str
    # The key of its files' checksums. Release 0.1 kept none.
    checksums: str | None = None
    # If it failed the gate and was promoted by hand: the number of the rejection's record, who promoted it, and why.
    overrides: int | None = None
    by: str | None = None
    reason: str = ""

    @property
    def is_imported(self) -> bool:
        """Whether it is a copy of the model's `start_from`, and so was not trained by tacl."""
        return self.update.startswith(IMPORTED_PREFIX)


class Candidate(Version, frozen=True, kw_only=True):
    """A version that is not live until it is promoted. The next update starts from it all the same.

    To see whether any record made a version live, check `record.state.live_since == record.number`.
    """

    # Whether canary servers' reports decide on it, instead of a person.
    canary: bool = False


class Rejection(Trained, frozen=True, kw_only=True):
    """An update failed the gate, and gets no version number. Its data is held, and joins the next update."""

    reason: str
    # Its files, while `VersionState.rejected` lists it. Release 0.1 kept none.
    folder: str | None = None
    checksums: str | None = None


class Promotion(Change, frozen=True, kw_only=True):
    """A candidate goes live. If it had been rejected, the data of the `restored` versions counts as learnt again."""

    version: int
    by: str
    reason: str = ""
    restored: tuple[int, ...] = ()


class CandidateRejection(Change, frozen=True, kw_only=True, tag="candidate_rejection"):
    """A person, or the canary's reports, turned a waiting candidate down."""

    version: int
    by: str
    reason: str = ""
    # The candidate, and those before it that `keep` has let expire. Their data joins the next update.
    undone: tuple[int, ...]
    # The later candidates, which were trained from it. Their data is new again.
    withdrawn: tuple[int, ...] = ()


class Rollback(Change, frozen=True, kw_only=True):
    """The data of `undone` is held. That of `redone`, which an earlier rollback undid, counts as learnt again."""

    version: int
    undone: tuple[int, ...]
    redone: tuple[int, ...] = ()
    # The candidates that were waiting. Their data is new again.
    withdrawn: tuple[int, ...] = ()
    # The user or the token that did it. Release 0.1 kept none.
    by: str | None = None


class Noticed(Change, frozen=True, kw_only=True):
    """Base of the records that say that known files were renamed, replaced or corrected.

    `moves` are pairs of an old and a new path, applied in order. A path that starts with "/" stands for content that is
    no longer in any file. The files in `mended` were corrected, so they no longer end in their held rows.
    """

    moves: tuple[tuple[str, str], ...] = ()
    mended: tuple[str, ...] = ()


class Held(Noticed, frozen=True, kw_only=True):
    reason: Literal["failed", "rewritten", "compacted", "excluded"]
    data: Listing
    detail: str = ""


class Adopted(Noticed, frozen=True, kw_only=True):
    """Rewritten data that the model's config says to ignore. It counts as learnt, although no version has it."""

    data: Listing


class Moved(Noticed, frozen=True, kw_only=True):
    """Files were renamed, replaced or corrected, and no data was held or adopted for it."""


class Repeat(Value, frozen=True, array_like=True):
    piece: Piece
    origin: str


class Repeated(Change, frozen=True, kw_only=True):
    """The rows of a file that are copies of another file's, and are learnt only there.

    It replaces the file's last such record.
    """

    path: str
    repeats: tuple[Repeat, ...]
    # Original files that were deleted before they were learnt, so that their rows are learnt from this file.
    freed: tuple[str, ...] = ()


class Shrunk(Change, frozen=True, kw_only=True):
    """A source that is given whole has lost most of its rows, and is held. With nothing `lost`, the rows are back."""

    source: str
    lost: Amount = Amount()
    left: Extent = Extent()
    detail: str = ""


class Decided(Change, frozen=True, kw_only=True):
    """A decision on holds: release their data to be learnt, drop it for good, or take it as learnt."""

    decision: Decision
    holds: tuple[int, ...]
    # The user or the token that decided. None if tacl did, and in release 0.1.
    by: str | None = None


class Abandoned(Change, frozen=True, kw_only=True):
    """The update's output is about to be removed, so no scheduler may publish it from here on."""

    # Its name under outputs/, which is its id if that is `safe`.
    folder: str


class Excluded(Change, frozen=True, kw_only=True):
    """No later update gets the data at these paths, or starts from any of `versions`, which have learnt it."""

    # As `tacl.sources.patterns` reads them.
    paths: tuple[str, ...]
    versions: tuple[int, ...]
    by: str
    reason: str = ""
    # The excluded files that have rows, each with a sketch by which those rows are recognised in other files.
    samples: Listing | None = None


class Readmitted(Change, frozen=True, kw_only=True):
    """Undoes the exclusion in record `exclusion`.

    No later update starts from any of `versions`, which lack its data.
    """

    exclusion: int
    versions: tuple[int, ...]
    by: str


AnyChange = (
    Version
    | Candidate
    | Promotion
    | CandidateRejection
    | Rejection
    | Rollback
    | Held
    | Adopted
    | Moved
    | Repeated
    | Shrunk
    | Decided
    | Abandoned
    | Excluded
    | Readmitted
)
Result = Version | Rejection | Abandoned


class VersionState(Value, frozen=True):
    """Which versions are live, waiting or kept after a record. Each record has it, so a reader needs only the last."""

    live: int | None = None
    # The record that made `live` live.
    live_since: int = 0
    last_version: int = 0
    # Earlier versions may have lost their files.
    oldest_kept: int = 1
    rejections_in_a_row: int = 0
    # The waiting candidates, oldest first. Each descends from the one before, and the first from `live`.
    waiting: tuple[int, ...] = ()
    # The labels of the rejected candidates that keep their files, oldest first: "7", or "r12" for one with no number.
    rejected: tuple[str, ...] = ()
    # The waiting candidate that canary servers load, and whether the model has ever had one.
    canary: int | None = None
    has_canary_link: bool = False
    # The record that last changed `head`. It is 0 in records of release 0.1, where `live_since` tells.
    head_since: int = 0
    # The waiting candidates that have learnt excluded data. None is the canary, and the next candidate replaces them.
    barred: tuple[int, ...] = ()

    @property
    def head(self) -> int | None:
        """The version that the next update starts from: the newest waiting candidate, or else the live one."""
        return self.waiting[-1] if self.waiting else self.live

    def keeps(self, label: str) -> bool:
        """Whether the candidate of this label can still be promoted, and so keeps its files."""
        return label in self.rejected or label in map(str, self.waiting)


def rejection_label(record: int) -> str:
    """The name of an update that failed the gate, which has no version number."""
    return f"r{record}"


class Record(Value, frozen=True):
    """A model's history is its records, numbered from 1. A writer recognises its own by the random `id`."""

    number: int
    id: str
    at_s: float
    change: AnyChange
    state: VersionState = msgspec.field(name="standing")


class Batch(Value, frozen=True):
    """A request's data as of record `after`: its `new` pieces, and a `snapshot` of the sources given `whole`."""

    after: int
    new: Listing | None = None
    snapshot: Listing | None = None
    # Pieces of the snapshot that other requests have failed on.
    skipped: Listing | None = None
    whole: tuple[str, ...] = ()
    extents: dict[str, Extent] = {}
    # Files that were overwritten since an earlier request listed them.
    replaced: tuple[str, ...] = ()
    # How many rows of `new` are not also in the snapshot.
    rows_once: int = 0
    # The paths of rejected data that are still in their sources.
    rejected: tuple[str, ...] = ()
    # Whether to train even if the head has had just this data.
    forced: bool = False
    # The paths that were excluded when it was listed.
    excluded: tuple[str, ...] = ()
    # By source, the length of the window that it was listed with, if it has one.
    windows_s: dict[str, float] = {}

    @property
    def rows(self) -> int:
        """The number of rows in one epoch. It is an estimate if a training window cuts through a file."""
        return self.rows_once + sum(self.extents[source].rows for source in self.whole)


class Pinning(Value, frozen=True):
    """An update's parent and data, as of record `after`. Each epoch trains on both `old` and `new`."""

    update: str
    after: int
    parent: int | None
    place: str | None = None
    new: Listing | None = None
    old: Listing | None = None
    joined: tuple[int, ...] = ()
    # For a tuning trial, the key of its search's copy of the base version.
    base: str | None = None
    # The model's settings at the time.
    recipe_digest: str | None = None
    train_on: str | None = None
    extents: dict[str, Extent] = {}
    # The rows in one epoch, if a training window makes that fewer than the listings have.
    rows: int | None = None
    # With a restart, `old` also has the data that the versions after its base had learnt.
    restart: Restart | None = None
    # Excluded files are in no listing. A table's excluded rows are left out as it is fetched.
    excluded: tuple[str, ...] = ()

    @property
    def base_version(self) -> int | None:
        """The version that its trainer starts from."""
        return self.restart.base if self.restart else self.parent

    # By name, the version of each upstream model that was live at the time.
    upstream: dict[str, int] = {}


class _Stored(msgspec.Struct, Generic[T]):
    format: int
    body: T


def encode(body: object) -> bytes:
    return msgspec.json.encode(_Stored(FORMAT, body)) + b"\n"


def decode(data: bytes, kind: type[T], url: str) -> T:
    stored: Any = _Stored
    try:
        found = msgspec.json.decode(data, type=dict).get("format")
        if isinstance(found, int) and found > FORMAT:
            raise NewerFormat(f"{url} is in format {found}, and this tacl reads up to {FORMAT}; upgrade tacl")
        body: T = msgspec.json.decode(data, type=stored[kind]).body
    except (ValueError, RecursionError) as error:
        raise TaclError(f"{url} is damaged ({error}); restore it from a backup") from None
    return body


def safe(name: str) -> str:
    """Turn any id into a unique file name, even on a file system that ignores letter case."""
    if re.fullmatch(r"[a-z0-9][a-z0-9_~-]{0,79}", name):
        return name
    readable = re.sub(r"[^a-z0-9]+", "-", name[:40].lower()).strip("-") or "id"
    return f"{readable}+{hashlib.sha256(name.encode(errors='surrogatepass')).hexdigest()[:24]}"
