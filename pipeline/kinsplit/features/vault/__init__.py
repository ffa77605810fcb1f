"""Hidden test labels."""
