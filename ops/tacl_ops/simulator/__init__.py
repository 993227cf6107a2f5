"""Simulates tacl, or another policy, on a cluster and requests that a folder of tables describes."""
