"""From input files to rows and vectors."""
