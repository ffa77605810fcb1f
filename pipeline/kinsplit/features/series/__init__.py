"""A folder of splits that form one chain."""
