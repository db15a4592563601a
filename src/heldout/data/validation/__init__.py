"""Validate a table and its roles, and encode it as a dataset."""
