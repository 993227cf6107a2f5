"""Logging, optional packages and remote file systems, set up once for every process."""
