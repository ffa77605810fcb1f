"""Scoring predictions on a held-out set."""
