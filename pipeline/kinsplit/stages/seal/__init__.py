"""Exact verification: comparing every held-out row with every row."""
