"""The proof that no held-out row leaks."""
