"""The types that a policy function is given."""

from tacl_ops.simulator.snapshot import Job, Snapshot

__all__ = ["Job", "Snapshot"]
