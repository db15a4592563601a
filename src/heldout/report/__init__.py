"""Render result records as text, worked steps, plots and HTML pages."""
