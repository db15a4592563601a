"""Solvers that reproduce scikit-learn's estimators on many splits at once."""
