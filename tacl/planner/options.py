"""The switches that turn parts of the planner off."""

from typing import NamedTuple

from tacl.core.domain import Penalty


class Options(NamedTuple):
    """What the planner may do: split an update into `legs`, and merge requests.

    `penalty` replaces every request's own penalty. A planner that is not `live` knows all requests beforehand, so it
    saves no capacity for future ones and has no reason to start short updates early.
    """

    legs: bool = True
    merging: bool = True
    penalty: Penalty | None = None
    live: bool = True
