"""The order in which training reads its rows."""
