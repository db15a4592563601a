"""One module for each model kind, named as on the command line."""
