"""Whole jobs: the stage graphs of `run`, `audit` and `calibrate`, and their driver."""
