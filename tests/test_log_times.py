"""The order of a log's rows, and what its times show."""

import json
import warnings

import numpy as np
import pandas as pd
import pytest

from gym_loop import read_log
from gym_loop._cli import main
from tests.support import assert_covers, assert_rate_at_most


def order(options=None, **times):
    """Of the rows of one episode."""
    n = len(next(iter(times.values())))
    log = {"episode": [1] * n, "state": range(n), "reward": [0] * n, **times}
    run = read_log(log, terminated=True, **{"time": list(times)} | (options or {}))
    return run.columns()["state"].tolist()


def codes(notes):
    return [note.code for note in notes]


def test_a_column_called_time_that_nobody_named():
    with pytest.warns(UserWarning, match="time changed the order.*time=False"):
        assert order({"time": None}, time=[900, 860]) == [1, 0]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert order({"time": False}, time=[900, "soon"]) == [0, 1]
        assert order(time=[900, 860]) == [1, 0]
        interleaved = {"episode": [2, 1, 2], "time": [5, 1, 6], "state": [0] * 3, "reward": [0] * 3}
        read_log(interleaved, terminated=True)


def test_years_with_a_fraction_are_numbers():
    assert order(year=["2024.5", "2024.25", "2024.75"]) == [1, 0, 2]


def test_ties_keep_their_order_and_are_counted():
    times = np.random.default_rng(0).integers(3, size=200).tolist()
    with pytest.warns(UserWarning, match="200 rows share their time"):
        assert order(t=[*times, 9]) == [*sorted(range(200), key=times.__getitem__), 200]


def test_several_columns_and_formats():
    days, clocks = ["01/02/2024", "02/01/2024", "01/02/2024"], ["10:00", "11:00", "9:30"]
    assert order(year=[2024, 2023, 2024], week=[10, 52, 9]) == [1, 2, 0]
    with pytest.raises(ValueError, match="day or the month: pass time_format"):
        order(day=days, clock=clocks)
    assert order({"time_format": "%d/%m/%Y %H:%M"}, day=days, clock=clocks) == [1, 2, 0]
    assert order({"time_format": "%m/%d/%Y"}, day=days, clock=clocks) == [2, 0, 1]
    assert order({"time_format": "%d%m%Y"}, day=[1022024, 5022024, 31012024]) == [2, 0, 1]
    assert order({"time_format": "%H:%M%z"}, at=["09:00+0000", "10:00+0200"]) == [1, 0]
    assert order({"time_format": "%d/%m/%Y"}, day=pd.to_datetime(["2025", "2024"])) == [1, 0]
    with pytest.raises(ValueError, match=r"row 1: expected a time in the format.*'31/02/2024'"):
        order({"time_format": "%d/%m/%Y"}, day=["01/02/2024", "31/02/2024"])
    with pytest.raises(ValueError, match="needs a column of times"):
        order({"time": False, "time_format": "%Y"}, day=[1])


def test_the_command_line_has_the_options(tmp_path, capsys):
    text = "episode,time,n,state,reward\n1,01/02/24,1,é,0\n1,02/01/24,1,b,8\n"
    (path := tmp_path / "log.csv").write_text(text, encoding="cp1252")
    for line, value in [
        (f"{path} --time false", 4),
        (f"{path} --time time n --time-format %d/%m/%y", 8),
        (f"--time time {path} --time-format %m/%d/%y", 4),
    ]:
        assert (
            main(f"log {line} --encoding cp1252 --terminated true --gamma .5 --json".split()) == 0
        )
        assert json.loads(capsys.readouterr().out)["start"]["value"] == value
    assert main(["log", "--time", "n"]) == 2 and "FILE" in capsys.readouterr().err


def customers(seed, churn):
    """They join over 24 months. ``churn`` is of the id and the month."""
    rng, rows = np.random.default_rng(seed), []
    for customer, joined in enumerate(rng.integers(24, size=1500).tolist()):
        for month in range(joined, 24):
            rows.append((customer, month, "active", 1, rng.random() < churn(customer, month)))
            if rows[-1][-1]:
                break
    return pd.DataFrame(rows, columns=["episode", "month", "state", "reward", "terminated"])


def test_drift_is_looked_for_in_time():
    log = customers(0, lambda _, month: 0.3 if month >= 12 else 0.1)
    assert "drift" in codes(read_log(log, time="month").estimate(1).notes)
    by_id = customers(0, lambda customer, _: 0.3 if customer >= 750 else 0.1)
    assert "drift" not in codes(read_log(by_id).check_markov().notes)
    rewards = np.random.default_rng(0).random(4000) < np.repeat([0.2, 0.8, 0.2, 0.2], 1000)
    in_order = {"state": [0] * 4000, "reward": rewards, "terminated": [True] * 4000}
    assert codes(read_log(in_order).check_markov().notes) == ["drift"]


def test_a_steady_log_seldom_drifts():
    runs = [read_log(customers(seed, lambda *_: 0.1), time="month") for seed in range(20)]
    assert_rate_at_most(sum(not run.check_markov().passed for run in runs), 20, 0.01)


def test_advice_for_a_censored_log_is_not_to_average_its_episodes():
    log = customers(0, lambda customer, _: 0.5 if customer % 2 else 0.02)
    run, ended = read_log(log), int(log["terminated"].sum())
    assert f"1,500 ended episodes ({ended:,} terminated, {1500 - ended:,} truncated)" in repr(run)
    result = run.estimate(1)
    assert_covers(result.start, (1 / 0.5 + 1 / 0.02) / 2)
    assert "A mean over episodes would leave that part out" in result.notes[-1]


MONTHS = pd.date_range("2020", periods=60, freq="MS")


@pytest.mark.parametrize(
    ("times", "uneven"),
    [
        (MONTHS, False),
        (MONTHS.strftime("%Y%m").astype(int), False),
        (pd.bdate_range("2020", periods=60), False),
        (np.cumsum(np.random.default_rng(0).exponential(size=60)), True),
        (MONTHS[[*range(30), 59]].strftime("%Y-%m-%d"), True),
    ],
)
def test_uneven_gaps_get_a_note_where_they_are_discounted(times, uneven):
    n = len(times)
    run = read_log({"time": times, "state": [0] * n, "action": [0] * n, "reward": [1] * n})
    for ask in (run.estimate, run.action_values):
        assert ("uneven_times" in codes(ask(0.5).notes)) == uneven
        assert "uneven_times" not in codes(ask(1).notes)
