"""Incremental splits: what earlier runs have used, and what this run leaves for the next."""
