"""Additive models: penalized terms whose smoothing parameters are chosen by REML."""
