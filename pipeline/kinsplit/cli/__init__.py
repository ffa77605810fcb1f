"""The command line: the only part of kinsplit that prints."""
