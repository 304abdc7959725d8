"""Who judges the greedy policy: the training steps, else real episodes, else training's own."""

import math
from collections.abc import Callable
from typing import Any

from gym_loop.sb3._follower import Follower
from gym_loop.sb3._incumbent import Incumbent
from gym_loop.sb3._referee import Referee
from gym_loop.sb3._scores import EvaluatedScore, Score

_PATIENCE = 10_000


class Judges:
    """Those of one model's run.

    Args:
        follower: Of its steps.
        referee: Its ``env`` is None if there are no real episodes.
        incumbent: The best model so far.
        now: The timestep at which they begin.
        spent: The real steps of earlier calls of ``learn``; None if those are not known.

    Attributes:
        obstacle: What was known to rule out the training steps before this call of ``learn``.
        lacks: Why the training steps' latest look gave no return.
    """

    def __init__(
        self,
        follower: Follower,
        referee: Referee,
        incumbent: Incumbent,
        now: int,
        spent: int | None,
    ) -> None:
        self._follower, self._referee, self._incumbent = follower, referee, incumbent
        self._last_told, self._first_timestep = now, now if spent is None else 0
        referee.n_steps = spent or 0
        self.obstacle = self.lacks = ""

    def why_not_by_steps(self) -> str:
        """What has ended the training steps' say on the greedy policy, if anything has."""
        follower, greedy = self._follower, self._follower.greedy
        if self.obstacle or greedy is None:
            return self.obstacle or "its steps were not summed from the first call of learn on"
        if self._referee.env is not None and (follower.episodes.monitor_differs or follower.notes):
            return "a wrapper changes the training rewards, or where episodes end"
        return greedy.obstacle or greedy.fault

    def by_steps(self, now: int) -> tuple[Score | None, str]:
        """Their score, if they give one; and why another judge must step in, if one must."""
        follower, score = self._follower, None
        follower.run.flush()
        if follower.greedy and not self.why_not_by_steps():
            score, self.lacks = follower.greedy.look(follower.notes), follower.greedy.lacks
        if why := self.why_not_by_steps():
            return None, why
        # Early looks often have no return. If that lasts, though episodes end, it may stay so.
        if not self.lacks or math.isnan(follower.episodes.mean()):
            self._last_told = now
        if self._referee.env is None or now <= 2 * self._last_told + _PATIENCE:
            return score, ""
        return None, self.lacks.removesuffix(".")

    def by_real_episodes(
        self,
        model: Any,
        now: int,
        n_episodes: int | None,
        is_last: bool,
        evaluate: Callable[..., EvaluatedScore],
    ) -> Score | None:
        """The best model so far needs them too, if something else had judged it."""
        incumbent, referee = self._incumbent, self._referee

        def look_at(model: Any) -> Score | None:
            n_steps, wanted = referee.afford(now - self._first_timestep, n_episodes, is_last)
            if not n_steps:
                return None
            return referee.hedged(evaluate(model, n_steps=n_steps, n_episodes=wanted))

        incumbent.refresh()
        if incumbent.model is not None and not _is_evaluated(incumbent.score):
            incumbent.score = look_at(incumbent.model) or incumbent.score
            if not _is_evaluated(incumbent.score):  # It must not lose for its episodes being long.
                return None
        return look_at(model)


def _is_evaluated(score: Score | None) -> bool:
    return isinstance(score, EvaluatedScore) and not all(
        math.isnan(score.merit(name)) for name in ("episode_return", "value")
    )
