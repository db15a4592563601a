"""Standard errors, relativities and rating tables of a fitted model."""

RATING_TABLE_SUFFIXES = (".xlsx", ".csv")  # here, because the CLI needs them at startup
