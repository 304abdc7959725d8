"""Turn what environments return into transitions, and nothing more."""
