"""From segments to values and intervals. docs/method.md defines the terms."""
