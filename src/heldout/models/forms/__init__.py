"""The forms in which a fit predicts without its training rows. Their fields are the saved-model format."""
