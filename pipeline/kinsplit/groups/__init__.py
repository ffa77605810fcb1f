"""From pairs and keys to groups."""
