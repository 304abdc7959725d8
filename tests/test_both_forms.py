"""The kernel gives the same answers compiled as it does as Python."""

import pickle
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

from gym_loop import RecordStateValues
from gym_loop._estimators import segments
from testbed.envs import LAKE
from tests.support import ESTIMATORS, act_randomly, assert_same, play, random_events

OTHER_FORM = """
import pickle, sys
from testbed import uncompiled
uncompiled.use()
from tests.test_both_forms import go_on, segments
assert segments.__file__.endswith(".py")
sys.stdout.buffer.write(pickle.dumps(go_on(pickle.load(sys.stdin.buffer))))
"""


def go_on(envs):
    for env in envs:
        play(act_randomly(env, 1000).estimator, random_events(0, 1000, 16, 3, 0.02))
        env.estimator.update_batch(*zip(*[(0, 1, 1), (1, 2, 0)] * 200, strict=True))
    return envs


@pytest.mark.skipif(segments.__file__.endswith(".py"), reason="there is only one form here")
def test_pickles_cross_from_one_form_to_the_other_and_the_results_agree():
    options = [{"estimator": name} for name in ESTIMATORS] + [{"window": 500}, {"states": [0, 4]}]
    envs = go_on([RecordStateValues(gym.make(LAKE), 0.9, **own) for own in options])
    command, root = [sys.executable, "-c", OTHER_FORM], Path(__file__).parents[1]
    theirs = pickle.loads(subprocess.check_output(command, input=pickle.dumps(envs), cwd=root))
    for pair in zip(go_on(go_on(envs)), go_on(theirs), strict=True):
        assert_same(*(env.estimate() for env in pair), tolerance=1e-12)
        running = [[env.estimator.value(state) for state in range(16)] for env in pair]
        np.testing.assert_allclose(*running, rtol=1e-12)
