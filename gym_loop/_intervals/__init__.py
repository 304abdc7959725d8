"""Estimates and their confidence intervals. docs/method.md derives them."""
