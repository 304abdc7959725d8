"""Looks into environments, and turns what they return into steps."""
