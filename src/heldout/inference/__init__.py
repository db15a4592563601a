"""Compute errors, intervals and verdicts from held-out predictions."""
