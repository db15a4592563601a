"""Rank candidates, select among them, and write the notes of a comparison."""
