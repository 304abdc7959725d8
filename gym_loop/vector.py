"""The twin of `gym_loop.RecordStateValues` for Gymnasium's vector environments."""

from gym_loop._sources.vector import RecordStateValues

__all__ = ["RecordStateValues"]
