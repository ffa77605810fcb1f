"""A series: one folder of splits, each of which continues the one before it."""
