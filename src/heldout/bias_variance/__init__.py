"""The decomposition of test error into bias², variance and noise."""
