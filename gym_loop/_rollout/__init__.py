"""Runs a policy in an environment, and produces its steps and episodes."""
