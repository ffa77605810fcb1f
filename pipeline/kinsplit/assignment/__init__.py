"""Choosing the groups to hold out."""
