"""Design matrices, factorizations and quadratic forms."""
