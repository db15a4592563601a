"""The solver for generalized linear models: iteratively reweighted least squares."""
