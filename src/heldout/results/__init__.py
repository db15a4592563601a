"""Plain result records, and their JSON."""
