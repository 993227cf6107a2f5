"""What users' simulator policies import. The simulator itself is in tacl_ops.simulator."""
