"""Models on a subset of a formula's columns or terms, which share the work of the full formula."""
