"""States, and the one form that checked transitions take."""
