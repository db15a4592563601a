"""Metrics that are not means of per-row losses, such as the AUC, and scikit-learn's scorers."""
