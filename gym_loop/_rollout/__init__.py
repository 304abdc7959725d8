"""Runs policies: `evaluate` and `compare`."""
