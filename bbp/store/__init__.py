"""The database: the only package with SQL."""

VIEWS = ("profiles", "window_counts", "responses", "results")
