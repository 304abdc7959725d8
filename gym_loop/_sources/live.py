"""What the wrappers and the training callback share: an estimator that is fed as steps come."""

from dataclasses import replace

from gym_loop._base.checks import as_count
from gym_loop._estimators.base import Estimator
from gym_loop._intervals.interval import Interval
from gym_loop._intervals.results import StateValues
from gym_loop._intervals.tails import Tail, heavy_rewards
from gym_loop._offline.diagnosed import DiagnosedEstimator
from gym_loop._offline.markov import RISK_IF_REPEATED, MarkovCheck, check_markov
from gym_loop._offline.trajectory import Trajectory
from gym_loop._recording.recorder import Recorder, recorders_of
from gym_loop._steps.buffer import Listener, StepBuffer
from gym_loop._steps.repeats import refuse_repeats
from gym_loop._steps.states import StateNames
from gym_loop._steps.steps import Origin, Steps

DEFAULT_STEPS, DEFAULT_STATE_BYTES = 100_000, 4_000_000
_WORK_OF_A_STEP = 150


class LiveRun:
    """An estimator, and the latest of the steps that this source has given it.

    The estimator may know more: earlier steps, and those of other sources that share it.

    Args:
        estimator: If it has ``states``, nothing is kept, since its user wants constant memory.
        keep_steps: How many steps to keep. None: `DEFAULT_STEPS`, or fewer if their states are many
            or large.
        listener: It is given every step, kept or not, by the next `flush` at the latest.

    Attributes:
        work: What `estimate_blend` last spent on the kept steps, in the units of `Valuation.work`.
    """

    def __init__(
        self, estimator: Estimator, keep_steps: int | None, listener: Listener | None = None
    ) -> None:
        capacity = DEFAULT_STEPS if keep_steps is None else as_count("keep_steps", keep_steps)
        if estimator._settings.get("states"):
            capacity = 0
        most_bytes = DEFAULT_STATE_BYTES if keep_steps is None else float("inf")
        self.estimator = estimator
        self._buffer = StepBuffer(capacity, most_bytes, listener)
        self._check, self._n_markov_checked = MarkovCheck((), (), 0), 0
        self._tail: Tail | None = None
        self._origin = Origin()
        self._n_rollouts = self._n_envs = self._n_checked = self.work = 0

    def recorders(self, origin: Origin, n_envs: int) -> list[Recorder]:
        """Make a recorder for each of some environments that are new to this run."""
        recorders, self._origin = recorders_of(n_envs, origin, self.estimator), origin
        self._buffer.origin = origin
        if self._buffer.capacity or self._buffer.listener:
            for env, recorder in enumerate(recorders):
                recorder.hold(self._buffer, self._buffer.stream_of(self._n_rollouts, env))
        self._n_rollouts, self._n_envs, self._n_checked = self._n_rollouts + 1, n_envs, 0
        return recorders

    def listen(self, listener: Listener) -> None:
        """Give a listener the kept steps and all later ones, in place of any earlier listener."""
        if not self._buffer.capacity:
            raise ValueError(
                "this wrapper keeps no steps, under keep_steps=0 or states=: leave those out"
            )
        self._buffer.listen(listener)

    def flush(self) -> None:
        with self.estimator._kernel.lock:
            self._buffer.flush()

    def trajectory(self) -> Trajectory | None:
        if not self._buffer.capacity:
            return None
        return Trajectory._of(self._kept())

    def estimate(self, interval: Interval) -> StateValues:
        """The values of a fixed policy, after a diagnosis of the kept steps."""
        with self.estimator._kernel.lock:
            return DiagnosedEstimator(self.estimator, self._kept()).values(interval, StateNames())

    def estimate_blend(self, interval: Interval) -> StateValues:
        """The values of a policy that is learning: a blend over the window, cheap enough to ask
        often.

        The Markov check goes by action, which a change of policy does not upset. It is made again
        when the steps have doubled, and so is that for a heavy tail.
        """
        estimator, steps = self.estimator, None
        if estimator.n_steps >= 2 * self._n_markov_checked:
            steps = self._kept()
            check = check_markov(steps, estimator.gamma, by_action=True, risk=RISK_IF_REPEATED)
            self._n_markov_checked, self._tail = estimator.n_steps, heavy_rewards(steps)
            if not (check.passed or check._is_drift[0]):
                self._check = check
        if self._check.passed and not estimator._kernel.history.aliased:
            origin = self._origin
            values = replace(estimator._estimate(interval), _facts=origin.facts)
            values = values._with_notes(*origin.notes)
            return values if interval.return_range else values._with_tail(self._tail)
        self.work = _WORK_OF_A_STEP * len(steps := steps or self._kept())
        return DiagnosedEstimator(estimator, steps, self._check).values(interval, StateNames())

    def _kept(self) -> Steps:
        """The kept steps. As they grow, the latest environments are checked for repeating each
        other.
        """
        with self.estimator._kernel.lock:
            steps, n_steps = self._buffer.steps(), self.estimator.n_steps
        if self._n_envs > 1 and n_steps > 1.25 * self._n_checked and len(steps):
            refuse_repeats(steps.streams()[-self._n_envs :])
            self._n_checked = n_steps
        return steps
