"""The three public estimators, each a thin shell over a kernel, and what they save."""
