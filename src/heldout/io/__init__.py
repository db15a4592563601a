"""Read files and frames into typed columns, and write output atomically."""
