"""Adapters between datasets and scikit-learn's estimators."""
