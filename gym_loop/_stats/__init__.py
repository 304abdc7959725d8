"""Questions put to a kept run, each a pure function of its steps, and `Trajectory` on top."""
