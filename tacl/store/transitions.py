"""How each kind of record changes a VersionState: which version is live, and which candidates wait or are kept."""

from msgspec.structs import replace

from tacl.store.records import (
    AnyChange,
    Candidate,
    CandidateRejection,
    Excluded,
    Promotion,
    Rejection,
    Rollback,
    Version,
    VersionState,
    rejection_label,
)

# The files of at most this many updates that failed the gate are kept, so that a person can still promote one.
KEPT_REJECTIONS = 3


def after(before: VersionState, change: AnyChange, number: int, keep: int | None) -> VersionState:
    """The state once `change` is record `number`. `keep` is the model's setting; with None, nothing expires."""
    match change:
        case Candidate():
            canary = before.canary or (change.version if change.canary else None)
            waiting = (*(each for each in before.waiting if each not in before.barred), change.version)
            state = replace(
                before,
                last_version=change.version,
                waiting=tuple(each for each in waiting if each == canary or each in waiting[-(keep or 0) :]),
                rejected=(),
                canary=canary,
                has_canary_link=before.has_canary_link or change.canary,
            )
        case Version():
            label = rejection_label(change.overrides) if change.overrides else None
            state = _gone_live(before, change.version, number, keep)
            state = replace(state, last_version=change.version, waiting=(), rejected=(), canary=None)
            state = replace(state, rejections_in_a_row=_rejected_after(before, label))
        case Promotion():
            waiting = tuple(each for each in before.waiting if each > change.version)
            label = str(change.version)
            state = replace(
                _gone_live(before, change.version, number, keep),
                waiting=waiting,
                rejected=() if change.restored else before.rejected,
                canary=_next_canary(before, waiting),
                rejections_in_a_row=min(_rejected_after(before, label), before.rejections_in_a_row),
            )
        case CandidateRejection():
            waiting = tuple(each for each in before.waiting if each < change.version)
            # An update that failed the gate was trained from the head, which is rejected now.
            earlier = (label for label in before.rejected if label.isdecimal())
            state = replace(
                before,
                waiting=waiting,
                rejected=(*map(str, before.waiting[len(waiting) :]), *earlier),
                canary=_next_canary(before, waiting),
                rejections_in_a_row=before.rejections_in_a_row + 1,
            )
        case Rejection():
            numbered = [label for label in before.rejected if label.isdecimal()]
            failed = [*before.rejected[len(numbered) :], *[rejection_label(number)] * bool(change.folder)]
            rejected = (*numbered, *failed[-min(keep or KEPT_REJECTIONS, KEPT_REJECTIONS) :])
            state = replace(before, rejected=rejected, rejections_in_a_row=before.rejections_in_a_row + 1)
        case Rollback():
            state = replace(before, live=change.version, live_since=number, waiting=(), rejected=(), canary=None)
        case Excluded():
            canary = None if before.canary in change.versions else before.canary
            state = replace(before, canary=canary, barred=(*before.barred, *change.versions))
        case _:
            return before
    state = replace(state, barred=tuple(each for each in state.waiting if each in state.barred))
    return state if state.head == before.head else replace(state, head_since=number)


def _gone_live(before: VersionState, version: int, number: int, keep: int | None) -> VersionState:
    """The state once `version` is live. The previous live version keeps its files despite `keep`, for a rollback."""
    oldest = min(version + 1 - keep, before.live or version) if keep else 1
    return replace(before, live=version, live_since=number, oldest_kept=max(before.oldest_kept, oldest))


def _next_canary(before: VersionState, waiting: tuple[int, ...]) -> int | None:
    """The canary after a decision: the same one if it still waits, and otherwise the newest waiting candidate."""
    if before.canary is None or before.canary in waiting:
        return before.canary
    return max((each for each in waiting if each not in before.barred), default=None)


def _rejected_after(before: VersionState, label: str | None) -> int:
    """How many of the rejected candidates have data that this candidate lacks."""
    if label in before.rejected:
        return len(before.rejected) - 1 - before.rejected.index(label)
    return len(before.rejected) if label else 0
