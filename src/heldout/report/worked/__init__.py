"""The worked steps that explain how a result was computed."""
