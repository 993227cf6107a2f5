"""What users import to run a search from Python. The tuner itself is in tacl_ops.tuner."""
