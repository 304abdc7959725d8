"""Tasks whose values are known exactly, and learners for them. Tests and benchmarks share these."""
