"""Lists the data of a request that came without a list, as from `tacl submit`, or whose list is out of date."""

import time
from contextlib import closing

from tacl.bus.messages import new_id
from tacl.config.model import ModelConfig
from tacl.core.domain import CancelCode
from tacl.core.events import Concluded
from tacl.errors import TaclError
from tacl.sources.source_set import SourceSet
from tacl.sources.unlearnt import UNREQUESTED
from tacl.store import ModelStore
from tacl.store.ledger import Ledger
from tacl.store.records import Batch


class NothingToLearn(TaclError):
    """There is no data for the request. The message is the reason that is shown for cancelling it."""

    def __init__(self, reason: str, code: CancelCode | None) -> None:
        super().__init__(reason)
        self.code = code

    def cancel(self, update: str) -> Concluded:
        return Concluded(update, "cancelled", reason=str(self), code=self.code)


def measure(
    update: str, model: ModelConfig, store: ModelStore, ledger: Ledger, store_url: str, *, may_be_empty: bool = False
) -> tuple[str, Batch]:
    """List what the sources hold now, and return the list's name and the list. It is removed with the update's folder.

    With `may_be_empty`, it is no error that a source with `train_on = "new"` has no new rows.
    """
    with closing(SourceSet(model, store, ledger, store_url)) as sources:
        sources.catch_up()
        now_s = time.time()
        if obstacle := sources.obstacle(now_s):
            raise TaclError(sources.failure or f"its data is not whole; it waits for {obstacle}")
        sources.seal()
        name = f"{store.update_key(update)}/{new_id()}"
        batch = sources.write_batch(name, UNREQUESTED, now_s, forced=True)
        if batch.new or batch.snapshot or batch.rejected or (may_be_empty and not batch.whole):
            return name, batch
        report, own = sources.report(), model.sources[0]
    if report.missing:
        raise TaclError(
            f"there is nothing at {report.missing[0]} yet; the scheduler must see the data as the watcher does"
        )
    notes = [f"{path}: {why}" for path, why in (report.unfinished.first | report.unreadable.first).items()]
    if any(hold.reason != "rejected" for hold in ledger.holds()):
        notes.append(f'"tacl held {store.name}" lists what is held')
    reason = "; ".join([f"there is no {'data' if own.gives_all else 'new data'} in {own.shown}", *notes])
    raise NothingToLearn(reason, None if own.gives_all else "no_new_data")
