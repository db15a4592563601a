"""Datasets, their validation, and the sources of their row blocks."""
