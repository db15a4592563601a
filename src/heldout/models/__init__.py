"""The model protocol, the refit loop, and the solvers that shortcuts share."""
