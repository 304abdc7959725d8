"""The online estimators of the paper. To follow one step, read kernel.py and then segments.py."""

from gym_loop._estimators.arguments import (
    EstimatorLike,
    first_gamma,
    make_estimator,
    refuse_instance,
)
from gym_loop._estimators.base import Estimator
from gym_loop._estimators.kinds import KINDS, LoopEstimator, ModelBasedEstimator, TDEstimator, load

__all__ = [
    "KINDS",
    "Estimator",
    "EstimatorLike",
    "LoopEstimator",
    "ModelBasedEstimator",
    "TDEstimator",
    "first_gamma",
    "load",
    "make_estimator",
    "refuse_instance",
]
