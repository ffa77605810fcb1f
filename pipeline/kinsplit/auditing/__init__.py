"""Checking a split that anyone made."""
