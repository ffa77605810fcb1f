"""Continuing a split: what an output remembers, and what the next run makes of it."""
