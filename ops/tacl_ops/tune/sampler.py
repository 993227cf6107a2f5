"""The search as an Optuna sampler."""

from tacl_ops.tuner.sampler import TaclSampler

__all__ = ["TaclSampler"]
