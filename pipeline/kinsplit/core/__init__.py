"""What every layer uses: errors, logging, array operations, and the names of splits and reasons."""
