"""Parse formula text into terms."""
