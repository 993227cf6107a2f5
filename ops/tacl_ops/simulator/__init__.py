"""What tacl, or another policy, would do on a cluster that a folder of tables describes."""
