"""Steps -> segments -> moments -> equations. docs/method.md defines the terms."""
