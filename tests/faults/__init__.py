"""Seeded fault simulation: the shipped daemons and workers on simulated threads, clocks, Redis and S3."""
