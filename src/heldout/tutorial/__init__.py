"""The lesson on test error, built on the public API."""
