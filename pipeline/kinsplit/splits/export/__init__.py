"""A split in the forms that other programs take."""
