"""Showing results: in a terminal, as a Markdown page, and as a chart."""
