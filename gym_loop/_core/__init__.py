"""Steps -> segments -> sums -> solve -> results. docs/method.md defines the terms."""
