"""Showing what each threshold would do."""
