"""Infer the type of a column, and parse its values."""
