"""``training_sums.npz``: a saved estimator, with the statistics of all training steps added.

docs/formats.md has the format.
"""

import io
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from gym_loop._base.checks import MAX_REWARD, Bounds, as_count, as_flag, as_table
from gym_loop._base.files import is_present, set_aside, signature
from gym_loop._base.notes import VALUES
from gym_loop._estimators.base import Estimator
from gym_loop._estimators.files import read_archive, write_archive
from gym_loop._estimators.kinds import load
from gym_loop._intervals.tails import Tail
from gym_loop._offline.diagnosis import Diagnosis
from gym_loop._offline.mdp import TERMINATED, Cells, EmpiricalMDP
from gym_loop._offline.transitions import TransitionStatistics
from gym_loop._policies.base import observation_of
from gym_loop._recording.episodes import EpisodeLengths
from gym_loop._steps.repeats import Replays
from gym_loop._steps.states import State, to_state
from gym_loop._steps.steps import Origin
from gym_loop.sb3._greedy import GreedyEvaluator
from gym_loop.sb3._rollout_recorder import RolloutRecorder

VERSION = 1
_MAX_BYTES = 2**33
_LENGTH_KEYS = ("longest", "n_ended", "n_cut", "n_cut_at_longest")  # For `EpisodeLengths`.
_COUNT, _REWARD = Bounds(0, 2**53, whole=True), Bounds(-MAX_REWARD, MAX_REWARD)


class SumsFile:
    """Saves and restores a callback's transition statistics, and notices if others write them."""

    def __init__(self) -> None:
        self._file: Path | None = None
        self._signature: object = None

    def has_changed(self, file: Path | None) -> bool:
        return file is not None and (file, signature(file)) != (self._file, self._signature)

    def save(self, file: Path | None, rollouts: RolloutRecorder, timestep: int) -> None:
        if file:
            write_archive(file, _snapshot(rollouts, timestep))
        self._file, self._signature = file, signature(file)

    def restore(
        self,
        file: Path | None,
        estimator: Estimator,
        greedy: GreedyEvaluator | None,
        origin: Origin,
        timestep: int,
    ) -> Estimator | None:
        """Fill ``greedy`` from the file. Returns the saved estimator, if that fits."""
        earlier = None
        if file and is_present(file):
            try:
                earlier = _restore(file, estimator, greedy, origin, timestep)
            except (zipfile.BadZipFile, EOFError, LookupError, TypeError, ValueError) as error:
                why = f"{file} is damaged, or does not fit this run ({error})."
                set_aside([file], f"{why} Training goes on without it.")
        self._file, self._signature = file, signature(file)
        return earlier

    def set_aside_for(self, transitions: TransitionStatistics) -> None:
        """Keep the file whose sums the new steps have contradicted."""
        why = (
            f"{transitions.contradiction}. So the task seems to have changed, and the estimates "
            "now rest only on the steps since resuming."
        )
        transitions.contradiction = ""
        set_aside(filter(None, [self._file]), why)


def _snapshot(rollouts: RolloutRecorder, timestep: int) -> dict[str, Any]:
    """The file's content: the estimator's snapshot, and the empirical MDP if there is one."""
    estimator, greedy, origin = rollouts.estimator, rollouts.greedy, rollouts.origin
    training = {"version": VERSION, "timestep": timestep, "state_fn": origin.state_fn is not None}
    if greedy is None:
        return estimator._snapshot() | {"training": training}
    sums = greedy.transitions.sums()
    details = {
        "states": sums.state_names[1:],
        "actions": sums.action_names[1:],
        "first_state": sums.first_state,
        "n_episodes": sums.n_episodes,
        "ages": dict(zip(_LENGTH_KEYS, sums.episode_lengths, strict=True)),
        "tells_success": sums.tells_success,
        "notes": _findings_in(sums.diagnosis),
        "suspects": sums.diagnosis.suspects,
        "replays": greedy.transitions.replays.sample(),
        "observations": list(greedy.observations.items()),
        "masks": [(state, list(mask)) for state, mask in greedy.masks.items()],
    }
    return estimator._snapshot() | {
        "training": training | details,
        "training_cells": np.column_stack(sums.cells),
        "training_ends": np.column_stack(sums.ends),
        "training_starts": sums.start_counts,
    }


def _restore(
    path: Path, estimator: Estimator, greedy: GreedyEvaluator | None, origin: Origin, timestep: int
) -> Estimator | None:
    """Fill ``greedy``, once the whole file has passed. Returns its estimator, if that fits."""
    with zipfile.ZipFile(io.BytesIO(path.read_bytes())) as archive:
        saved = read_archive(archive, _MAX_BYTES)
    training, earlier = saved["training"], load(path, max_bytes=_MAX_BYTES)
    if training["version"] != VERSION:
        raise ValueError(
            f"it has format version {training['version']!r}, and this release reads up to "
            f"{VERSION}: upgrade to a newer gym_loop"
        )
    observations = {to_state(state): to_state(x) for state, x in training.get("observations", ())}
    if training["state_fn"] != (origin.state_fn is not None) or not _agree(observations, origin):
        raise ValueError("another state_fn made its states")
    # Its window is of the latest policies, which are not those of an earlier checkpoint.
    fits = (
        as_count("timestep", training["timestep"]) <= timestep
        and (type(earlier), earlier._settings) == (type(estimator), estimator._settings)
        and (origin.state_fn is None or bool(observations))
    )
    if "training_cells" in saved:
        if greedy is None:
            raise ValueError("it has sums for the greedy policy, which is not being valued")
        masks = {to_state(state): bytes(mask) for state, mask in training["masks"]}
        greedy.transitions.restore(_sums(saved, origin))
        greedy.transitions.replays = Replays(
            (as_count("a hash", x), as_count("legs", n, 1)) for x, n in training.get("replays", ())
        )
        greedy.observations, greedy.masks = observations, masks
    for stream in list(earlier._kernel.streams):  # Their episodes end here.
        earlier.begin_episode(stream)
    return earlier if fits else None


def _agree(observations: dict[State, State], origin: Origin) -> bool:
    """Whether the present ``state_fn`` makes the saved states of the saved observations."""
    return origin.state_fn is None or all(
        to_state(origin.state_fn(observation_of(origin.observation_space, observation))) == state
        for state, observation in observations.items()
    )


def _sums(saved: dict[str, Any], origin: Origin) -> EmpiricalMDP:
    """The empirical MDP in a file, with each number checked against its bounds."""
    training = saved["training"]
    states, actions = ([None, *map(to_state, training[key])] for key in ("states", "actions"))
    if len(set(states)) < len(states) or len(set(actions)) < len(actions):
        raise ValueError("it has a state or an action twice")
    cells, ends = (
        _cells(name, saved[name], len(states), len(actions))
        for name in ("training_cells", "training_ends")
    )
    all_terminations, those_told = (np.array(x[:4])[:, x.terminated] for x in (cells, ends))
    if not np.array_equal(all_terminations, those_told):
        raise ValueError("training_ends does not match the terminations in training_cells")
    starts = as_table("training_starts", saved["training_starts"], count=_COUNT)[:, 0]
    first_state = as_count("first_state", training["first_state"])
    if not first_state < len(starts) == len(states):
        raise ValueError("training_starts or first_state does not match the states")
    return EmpiricalMDP(
        origin,
        states,
        actions,
        cells,
        starts.astype(int),
        first_state,
        as_count("n_episodes", training["n_episodes"]),
        EpisodeLengths(*[as_count(name, training["ages"][name]) for name in _LENGTH_KEYS]),
        ends,
        as_flag("tells_success", training["tells_success"]),
        _diagnosis(training["notes"], training["suspects"]),
    )


def _findings_in(diagnosis: Diagnosis) -> list[tuple[str, str, tuple[str, ...]]]:
    """A diagnosis as the file has it, with each finding under the code of its note."""
    findings = {"not_markov": diagnosis.hidden_state, "drift": diagnosis.drift}
    findings["heavy_tails"] = diagnosis.tail.finding if diagnosis.tail else ""
    return [(code, text, VALUES) for code, text in findings.items() if text]


def _diagnosis(saved_findings: Any, suspects: Any) -> Diagnosis:
    findings = {code: str(text).removesuffix(".") for code, text, _ in saved_findings}
    return Diagnosis(
        hidden_state=findings.get("not_markov", ""),
        drift=findings.get("drift", ""),
        suspects=tuple(map(to_state, suspects)),
        # An empirical MDP has no values with a heavy tail on either side.
        tail=Tail(True, findings["heavy_tails"]) if "heavy_tails" in findings else None,
    )


def _cells(name: str, table: Any, n_rows: int, n_action_rows: int) -> Cells:
    rows = Bounds(1, n_rows - 1, whole=True)
    cells = as_table(
        name,
        table,
        row=rows,
        action=Bounds(1, n_action_rows - 1, whole=True),
        end=rows._replace(low=TERMINATED),
        size=_COUNT._replace(low=1),
        reward=_REWARD,
        scatter=Bounds(0, MAX_REWARD**3),
        least=_REWARD,
        greatest=_REWARD,
    ).T
    return Cells(*cells[:3].astype(np.intc), *cells[3:]).pooled()
