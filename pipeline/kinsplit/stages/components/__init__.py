"""From links between rows to groups: connected components of any size."""
