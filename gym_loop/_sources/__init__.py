"""Saved ``EnvSpec``s and Minari datasets name the wrapper by this path, so it must stay."""
