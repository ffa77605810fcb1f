"""The stages of a split. They know constraints on rows, and none of the features."""
