"""Reading the corpus once: side tables, rows, vectors, and the check of their order."""
