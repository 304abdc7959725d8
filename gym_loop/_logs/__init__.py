"""Makes trajectories of logs and datasets."""
