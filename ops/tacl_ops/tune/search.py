"""The ask/tell search."""

from tacl_ops.tuner.search import Search

__all__ = ["Search"]
