"""Counting the leaks of a given split."""
