"""From sums and steps to estimates with intervals and notes. docs/method.md derives them."""
