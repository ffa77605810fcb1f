"""From counts to words: the report's sections, its warnings, its guarantee and its page."""
