"""Live sources of steps: the wrapper, a learner's training steps, and the rule for stopping.

Saved ``EnvSpec``s and Minari datasets name the wrapper by this path, so it must stay.
"""
