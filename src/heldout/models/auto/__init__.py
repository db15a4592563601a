"""The automatic additive model: its bases, the screening of candidate terms, and the search."""
