"""What users have on disk: saved estimators and datasets."""
