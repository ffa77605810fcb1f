"""Writing the output, reading it back to check it, and committing it.

A run first takes the folder (`claim`). `publishing` then stages the files in `_pending`, and has
`check_rows` and `check_ties` check them. `commit` copies them into place and writes `_SUCCESS`,
against which `verify` can check the output at any later time.
"""
