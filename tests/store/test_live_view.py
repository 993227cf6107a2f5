from tacl.store import Store
from tacl.store.records import Candidate, Promotion, Rollback, Version
from tacl.views.live import store_view


def test_only_a_rollback_counts_as_restoring_a_version(tmp_path):
    model = (store := Store(str(tmp_path))).model("m")
    changes = [
        Version(version=1, folder="outputs/a/a", update="a", parent=None),
        Candidate(version=2, folder="outputs/b/b", update="b", parent=1),
        Promotion(version=2, by="ci"),
        Rollback(version=1, undone=(2,)),
    ]
    seen = []
    for change in changes:
        model.commit(model.last(), change)
        seen.append(((live := store_view(store, "m").live).version, live.restored))
    assert seen == [(1, False), (1, False), (2, False), (1, True)]
