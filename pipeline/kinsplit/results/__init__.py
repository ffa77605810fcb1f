"""What the commands return and store: reports, answers and the result file."""
