"""Plots of result records. Each function returns a `Plot`, which draws on one Axes."""
