"""What the watcher says of a model's data, for `tacl status` and the metrics."""

from tacl.core.domain import Value

# This many rejected versions in a row raise an alert.
REJECTIONS_TO_ALERT = 3


class Amount(Value, frozen=True):
    """An amount of data. A file whose rows cannot be counted adds one row, so `rows` is also the number of samples."""

    files: int = 0
    rows: int = 0
    bytes: int = 0

    def __bool__(self) -> bool:
        return self.files > 0

    def __add__(self, other: "Amount") -> "Amount":
        return Amount(self.files + other.files, self.rows + other.rows, self.bytes + other.bytes)

    def __str__(self) -> str:
        files = f"{self.files:,} file{'s' * (self.files != 1)}"
        return files if self.rows == self.files else f"{self.rows:,} rows in {files}"


class Extent(Value, frozen=True):
    """The size of a source at one time. `rows` and `files` count what a trainer would be given."""

    rows: int = 0
    files: int = 0
    # The rows including those outside the training window, and the start of that window.
    all_rows: int = 0
    since_s: float | None = None
    # A digest of the data, to tell whether it has changed.
    digest: str = ""
    # A Delta table's own version.
    version: int | None = None


class Hold(Value, frozen=True):
    """Data that is kept from training. `id` is the number of the record that held it."""

    id: int
    # One of: rollback, failed, rewritten, compacted, excluded, rejected or shrunk.
    # Rejected data joins the next update by itself.
    # For shrunk, `amount` is what a source has lost, and what remains of the source is held.
    reason: str
    amount: Amount
    # The first few of the held files.
    paths: tuple[str, ...]
    detail: str = ""


class Waiting(Value, frozen=True):
    """A model's candidates that wait for a decision, oldest first, and when the oldest was trained."""

    versions: tuple[int, ...]
    # The one that canary servers load.
    canary: int | None
    since_s: float
    # The newest has learnt excluded data, and so cannot be promoted.
    is_barred: bool = False


class DataView(Value, frozen=True):
    """The watcher's report on a model.

    It goes to Redis as "watcher:MODEL" on a change, and at least every ten seconds.
    """

    model: str
    shown_s: float
    # When the source was last looked at; None until the first scan ends.
    scanned_s: float | None = None
    # Complete data that no trigger has fired for yet, and since when its oldest part has waited.
    unrequested: Amount = Amount()
    oldest_s: float | None = None
    # The data in open requests.
    requested: Amount = Amount()
    # The data of failed requests, and when the first of it will be requested again.
    failed: Amount = Amount()
    retry_s: float | None = None
    held: Amount = Amount()
    # The latest few holds. `held` leaves out rejected data, which needs nobody's decision.
    holds: tuple[Hold, ...] = ()
    # Files still being written, and files that cannot be read: how many, and the first few with the reason.
    unfinished_files: int = 0
    unreadable_files: int = 0
    unfinished: dict[str, str] = {}
    unreadable: dict[str, str] = {}
    # Files and folders that are not treated as data: how many, and the first few with the reason.
    ignored_files: int = 0
    ignored: dict[str, str] = {}
    # What the trigger still waits for, as in "1,200 more rows, or 3h more".
    waits_for: str = ""
    rejections_in_a_row: int = 0
    # These two repeat what the store says, for readers that cannot reach it.
    has_live_version: bool = False
    waiting: Waiting | None = None
    # How far the canary's reports have got.
    canary_progress: str = ""
    # What a person should look into, a sentence each.
    alerts: tuple[str, ...] = ()
    # The live version of each model that it comes after, or None if that has none yet.
    upstream: dict[str, int | None] = {}
    # Retraining with those upstream versions has failed, so downstream models must not wait for this one.
    upstream_failed: bool = False
