"""The files that commands write their results to."""
