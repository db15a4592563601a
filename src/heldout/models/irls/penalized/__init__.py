"""GLMs under a ridge or elastic-net penalty."""
