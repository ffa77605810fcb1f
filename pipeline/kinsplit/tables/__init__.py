"""From input files to columns and vectors."""
