"""Large tables as partitions that can be read independently."""
