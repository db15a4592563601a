"""Cross-validation of candidates, and scoring of their held-out predictions."""
