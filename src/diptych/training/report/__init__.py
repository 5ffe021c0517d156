"""The report of a run: one page that needs nothing outside itself."""
