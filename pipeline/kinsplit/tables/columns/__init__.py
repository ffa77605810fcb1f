"""What a column's values mean: ids, keys, classes, times and expressions."""
