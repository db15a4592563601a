"""Bases, design matrices and the coefficients on them."""
