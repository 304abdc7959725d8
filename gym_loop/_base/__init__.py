"""What every topic uses: checks on arguments, text, notes and optional dependencies."""
