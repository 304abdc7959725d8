"""Estimates with intervals, and what those allow for. docs/method.md derives them."""
