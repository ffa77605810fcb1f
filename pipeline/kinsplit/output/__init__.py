"""Writing, checking and describing a split."""
