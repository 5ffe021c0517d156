"""From a source's name to its rows: patterns, folders, and where a table's images are."""
