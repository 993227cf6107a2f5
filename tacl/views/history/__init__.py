"""What has happened, derived from the log: each leg that ran, and each request that ended."""
