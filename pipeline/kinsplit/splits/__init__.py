"""What is done with a finished split."""
