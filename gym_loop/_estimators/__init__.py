"""The online estimators of the paper. To follow one step, read kernel.py and then segments.py."""
