"""What a policy is worth: discounted state values with error bars, from one trajectory."""

from gym_loop import _envs, bounds, vector  # noqa: F401 (_envs registers the environments)
from gym_loop._base.notes import Note
from gym_loop._compare import compare
from gym_loop._compare.comparison import Comparison
from gym_loop._critic import evaluate_critic
from gym_loop._critic.calibration import Calibration
from gym_loop._critic.check import CriticCheck, check_critic
from gym_loop._estimators.base import Estimator
from gym_loop._estimators.kinds import LoopEstimator, ModelBasedEstimator, TDEstimator, load
from gym_loop._evaluate import evaluate
from gym_loop._evaluate.actions import evaluate_actions
from gym_loop._evaluate.evaluation import Evaluation
from gym_loop._evaluate.runner import Interrupted
from gym_loop._intervals.results import Estimate, StateValues
from gym_loop._logs.logs import read_log
from gym_loop._logs.minari import from_minari, read_minari
from gym_loop._offline.action_values import ActionValues, Mistake
from gym_loop._offline.episode_averages import EpisodeAverages
from gym_loop._offline.markov import MarkovCheck
from gym_loop._offline.trajectory import Trajectory
from gym_loop._saved.seeds import Seeds
from gym_loop._sources.progress import Progress
from gym_loop._sources.wrapper import RecordStateValues
from gym_loop._theory.exact import exact_values
from gym_loop._theory.process import MarkovRewardProcess

__version__ = "0.2.0"

__all__ = [
    "ActionValues",
    "Calibration",
    "Comparison",
    "CriticCheck",
    "EpisodeAverages",
    "Estimate",
    "Estimator",
    "Evaluation",
    "Interrupted",
    "LoopEstimator",
    "MarkovCheck",
    "MarkovRewardProcess",
    "Mistake",
    "ModelBasedEstimator",
    "Note",
    "Progress",
    "RecordStateValues",
    "Seeds",
    "StateValues",
    "TDEstimator",
    "Trajectory",
    "__version__",
    "bounds",
    "check_critic",
    "compare",
    "evaluate",
    "evaluate_actions",
    "evaluate_critic",
    "exact_values",
    "from_minari",
    "load",
    "read_log",
    "read_minari",
    "vector",
]
