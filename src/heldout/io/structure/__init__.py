"""Locate the header and the body among the lines of a text file or sheet."""
