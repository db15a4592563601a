"""File suffixes. The CLI imports this module at startup, so it has no imports."""

PLOT_SUFFIXES = (".png", ".svg", ".pdf")
PAGE_SUFFIXES = (".html", ".htm")
