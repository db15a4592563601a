"""The solvers for least squares, with and without a penalty."""
