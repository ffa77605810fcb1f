"""Approximate near-duplicate search: a quantizer, IVF cells, and exact cosines."""
