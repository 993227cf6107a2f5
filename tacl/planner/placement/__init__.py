"""Which workers the planned legs get, with whom, and how many workers are in use."""
