"""Frequency times severity: the datasets of the two parts, and the product of their fits."""
