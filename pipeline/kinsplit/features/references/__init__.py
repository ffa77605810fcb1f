"""Decontamination: keeping out the rows that match a benchmark."""
