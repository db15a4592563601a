"""Fitted models that stand alone: their predictions, summaries and files."""
