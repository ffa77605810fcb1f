"""Settings, each declared once for the flags, the job file and Python alike."""
