"""Finding pairs of similar vectors."""
