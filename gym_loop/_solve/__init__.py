"""From the sums of segments to values. docs/method.md defines the terms."""
