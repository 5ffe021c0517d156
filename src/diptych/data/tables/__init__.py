"""Every kind of table as column names and rows of cells."""
