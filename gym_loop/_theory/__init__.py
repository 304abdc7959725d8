"""Exact answers, where the dynamics are known."""
