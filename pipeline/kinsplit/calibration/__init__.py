"""What each threshold would do to a corpus."""
