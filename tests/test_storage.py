import errno
import io
import json
import os
import subprocess
import sys
import zipfile
from functools import reduce
from operator import getitem
from pathlib import Path
from random import Random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gym_loop import LoopEstimator, ModelBasedEstimator, TDEstimator, load
from tests.support import EVENTS, GAMMAS, assert_same, play, random_events

FIXTURES = Path(__file__).parent / "fixtures"
MAKERS = {
    "loop": lambda gamma, name: LoopEstimator(gamma, window=50),
    "loop, chosen": lambda gamma, name: LoopEstimator(gamma, states=[name(0), name(2)]),
    "model": lambda gamma, name: ModelBasedEstimator(gamma, smoothing=0.5),
    "td": lambda gamma, name: TDEstimator(gamma, k=3, step_exponent=0.7),
}
NAMES = [int, str, lambda s: 2**70 + s, lambda s: s + 0.5, lambda s: {"é\0\ud800": [s, ()]}]


def renamed(events, name):
    return [(name(e[0]), e[1], name(e[2]), *e[3:]) if len(e) > 1 else e for e in events]


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("storage") / "estimator.npz"


@pytest.fixture
def saved(tmp_path):
    play(LoopEstimator(0.9), random_events(0, 100, 5, 2, 0.05)).save(path := tmp_path / "a.npz")
    return path


@settings(max_examples=150)
@given(
    EVENTS,
    GAMMAS,
    st.sampled_from(list(MAKERS)),
    st.sampled_from(NAMES),
    st.floats(0, 1),
    st.booleans(),
)
def test_a_resumed_run_equals_an_uninterrupted_one(scratch, events, gamma, kind, name, at, bulk):
    events, stop = renamed(events, name), int(at * len(events))
    original = play(MAKERS[kind](gamma, name), events[:stop])
    if bulk:
        original.update_batch([name(0)] * 3, [1, 2, 3], [name(0)] * 3, stream="bulk")
    original.save(scratch)
    resumed = load(scratch)
    assert repr(resumed) == repr(original)
    for estimator in (original, resumed):
        play(estimator, events[stop:])
    assert resumed.estimate().to_dict() == original.estimate().to_dict()
    np.testing.assert_array_equal(running(original, name), running(resumed, name))
    assert resumed.new_stream() == original.new_stream()


@pytest.mark.parametrize("version", [1, 2, 3])
@pytest.mark.parametrize("kind", ["loop", "model", "td"])
def test_released_files_open_and_go_on(kind, version):
    """Each file had the first 150 of these events. Never write them again."""
    events = renamed(json.loads((FIXTURES / "events.json").read_text()), lambda s: (s, "x"))
    resumed, whole = load(FIXTURES / f"{kind}-v{version}.npz"), MAKERS[kind](0.9, None)
    play(whole, events[:150])
    if version == 1:  # What the release itself read from its file.
        expected = json.loads((FIXTURES / "values-v1.json").read_text())[kind]
        np.testing.assert_array_equal(running(resumed, lambda s: (s, "x")), expected)
    for estimator in (resumed, whole):
        play(estimator, events[150:])
    assert_same(resumed.estimate(), whole.estimate())
    for estimator in (resumed, whole):  # Running values are alike from their next solve on.
        play(estimator, events)
    np.testing.assert_allclose(*(running(x, lambda s: (s, "x")) for x in (resumed, whole)), 1e-9)


def running(estimator, name):
    return [[estimator.value(name(s)), estimator.count(name(s))] for s in range(8)]


def test_a_file_holds_no_schedule(saved):
    assert not {"solve_at", "upkeep_at", "has_cuts"} & set(unpacked(saved))


@pytest.mark.parametrize("version", [1, 2, 3])
@pytest.mark.parametrize("row", [99, -7, 0.5])
@pytest.mark.parametrize(
    ("kind", "part", "place"),
    [
        ("loop", "streams", (0, "row")),
        ("loop", "sums", (0, 0)),
        ("model", "sums", (0, 1)),
        ("loop", "marks", (0, 1)),
        ("model", "running", (0, 0)),
        ("td", "streams", (0, "row")),
        ("td", "values", (0, 0)),
        ("td", "start_counts", (0, 0)),
        ("td", "waiting", (0, 0, 0)),
    ],
)
def test_a_row_that_the_file_does_not_have_is_named(scratch, kind, part, place, row, version):
    parts = unpacked(FIXTURES / f"{kind}-v{version}.npz")
    reduce(getitem, place[:-1], parts[part])[place[-1]] = row
    repack(scratch, parts)
    with pytest.raises(ValueError, match=f"{part} has the (row|end) {row}, a state that"):
        load(scratch)


def unpacked(path):
    with np.load(path) as archive:
        arrays = dict(archive)
    return json.loads(arrays.pop("header").tobytes()) | arrays


def repack(path, parts):
    arrays = {name: x for name, x in parts.items() if isinstance(x, np.ndarray)}
    header = json.dumps({name: x for name, x in parts.items() if name not in arrays})
    np.savez(path, **arrays | {"header": np.frombuffer(header.encode(), np.uint8)})


NUMBERS = [-3, -1, 0, 1e-320, 1e-9, 0.5, 1, 2, 9, 151, 2**31, 2**63, 1e130, 1e308, np.inf, np.nan]


def spoil(part, random):
    """``part``, with one thing changed somewhere inside it."""
    if isinstance(part, np.ndarray) and part.size and random.random() < 0.9:
        part.flat[random.randrange(part.size)] = random.choice(NUMBERS)
        return part
    if isinstance(part, np.ndarray):
        return random.choice([part[1:], part.T, part.ravel(), np.concatenate([part, part])])
    if isinstance(part, dict | list) and part and random.random() < 0.9:
        key = random.choice(list(part) if isinstance(part, dict) else range(len(part)))
        part[key] = spoil(part[key], random)
        return part
    return random.choice([*NUMBERS, None, True, "x", [], {}, [0, "x"], [[1, 2]]])


@pytest.mark.filterwarnings("ignore:More than max_states")
def test_a_file_with_any_content_works_or_is_refused(scratch):
    files, opened = sorted(FIXTURES.glob("*.npz")), 0
    events = renamed(random_events(0, 30, 9, 2, 0.1), lambda s: (s, "x"))
    for seed in range(900):
        parts, random = unpacked(files[seed % len(files)]), Random(seed)
        name = random.choice(list(parts))
        repack(scratch, parts | {name: spoil(parts[name], random)})
        try:
            estimator = load(scratch)
        except ValueError as error:
            assert str(error).startswith(f"cannot load {scratch}")
            continue
        before = estimator.estimate().n_steps
        assert str(play(estimator, events).estimate()) and estimator.n_steps == before + 30
        opened += 1
    assert 50 < opened < 800


def test_the_file_is_where_it_was_asked_for_and_has_no_pickle(tmp_path):
    LoopEstimator(0.9).save(path := tmp_path / "run 1.state")
    assert list(tmp_path.iterdir()) == [path]
    with np.load(path, allow_pickle=False) as archive:
        assert {archive[name].dtype.name for name in archive} == {"uint8", "float64"}


def test_a_newer_file_is_told_from_a_damaged_one(saved):
    repack(saved, unpacked(saved) | {"version": 4})
    with pytest.raises(ValueError, match=r"version 4.*upgrade"):
        load(saved)


def test_foreign_files_are_refused(tmp_path):
    np.savez(tmp_path / "other.npz", results=np.array([{}]))
    (tmp_path / "text.npz").write_text("hello")
    for name in ("other.npz", "text.npz"):
        with pytest.raises(ValueError, match=f"{name}.*not a saved estimator"):
            load(tmp_path / name)
    with pytest.raises(FileNotFoundError, match="none"):
        load(tmp_path / "none.npz")


def test_a_file_that_declares_too_much_is_refused(saved):
    np.savez_compressed(saved, **np.load(saved), padding=np.zeros(10**6))
    assert saved.stat().st_size < 10**5
    with pytest.raises(ValueError, match=r"declares 8,0.*max_bytes=1,000,000"):
        load(saved, max_bytes=10**6)


def test_an_array_that_claims_a_huge_shape_is_refused(saved):
    claim = {"descr": "<f8", "fortran_order": False, "shape": (10**13,)}
    np.lib.format.write_array_header_1_0(member := io.BytesIO(), claim)
    with zipfile.ZipFile(saved, "a") as archive:
        archive.writestr("extra.npy", member.getvalue())
    with pytest.raises(ValueError, match="declares the shape"):
        load(saved)


@settings(max_examples=400)
@given(st.sampled_from(["loop", "model", "td"]), st.randoms(use_true_random=True))
def test_a_damaged_file_is_refused_or_unharmed(scratch, kind, random):
    whole = FIXTURES / f"{kind}-v1.npz"
    data = bytearray(whole.read_bytes())
    at, length = random.randrange(len(data)), random.choice([1, 1, 8, 500, len(data)])
    data[at : at + length] = random.choice([b"", bytes(length), random.randbytes(length)])
    scratch.write_bytes(data)
    try:
        estimator = load(scratch)
    except ValueError as error:
        assert str(error).startswith(f"cannot load {scratch}")
    else:
        assert estimator.estimate().to_dict() == load(whole).estimate().to_dict()


def test_a_full_disk_leaves_the_old_file_whole(saved):
    before = saved.read_bytes()
    script = f"""
import resource, gym_loop
estimator = gym_loop.load({str(saved)!r})
estimator.update_batch(range(1000), range(1000), range(1, 1001))
resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
estimator.save({str(saved)!r})
"""
    errors = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert f"[Errno {errno.EFBIG}] {os.strerror(errno.EFBIG)}: '{saved}'" in errors
    assert saved.read_bytes() == before and list(saved.parent.iterdir()) == [saved]


def test_ctrl_c_leaves_the_old_file_whole(saved, monkeypatch):
    def interrupt(descriptor):
        raise KeyboardInterrupt

    before = saved.read_bytes()
    monkeypatch.setattr("os.fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        LoopEstimator(0.5).save(saved)
    assert saved.read_bytes() == before and list(saved.parent.iterdir()) == [saved]
