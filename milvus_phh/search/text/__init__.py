"""Interpretation of a query's text: the dates, file names, metadata values and exclusions in it, and its typos."""
