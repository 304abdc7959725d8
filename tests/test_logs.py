import datetime
import gzip
import json
import math
import sys

import numpy as np
import pandas as pd
import pytest

from gym_loop import LoopEstimator, read_log
from gym_loop._cli import main
from testbed import zoo
from tests.support import SURE, assert_covers, codes, values_of

pytest.importorskip("pyarrow")

CLEAN = """user,month,state,reward,left
bob,2024-10-13,paid,9.5,false
ann,2024-10-01,paid,2,true
ann,2024-02-29,paid,12.25,false
bob,2024-09-30,trial,0,false
ann,2024-01-31,trial,0,false
"""
OPTIONS = {"episode": "user", "time": "month", "terminated": "left"}
STEPS = [
    ("paid", 2, None, True, False),
    ("paid", 9.5, None, False, True),
    ("paid", 12.25, "paid", False, False),
    ("trial", 0, "paid", False, False),
    ("trial", 0, "paid", False, False),
]


def steps(run):
    return sorted(zip(*run.columns().values(), strict=True), key=lambda step: step[:2])


@pytest.fixture
def read(tmp_path):
    def read(text, name="log.csv", **options):
        (path := tmp_path / name).write_text(text, encoding="utf-8", newline="")
        return read_log(path, **OPTIONS | options)

    return read


def dated(form):
    def change(line):
        user, day, rest = line.split(",", 2)
        return f'{user},"{datetime.date.fromisoformat(day):{form}}",{rest}'

    header, *lines = CLEAN.splitlines(keepends=True)
    return header + "".join(map(change, lines))


SPELLINGS = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "decimal comma": CLEAN.replace(",", ";").replace(".", ","),
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "letter case": CLEAN.replace("user,month,state", "User,MONTH ,State"),
    "spaces": CLEAN.replace(",", ", "),
    "empty rows": CLEAN.replace("true\n", "true\n\n,,,,\n"),
    "a title": "Customers\n\n" + CLEAN,
    "a padded title": "Customers,,,,\n,,,,\n" + CLEAN,
    "TRUE": CLEAN.replace("true", "TRUE").replace("false", "FALSE"),
    "yes": CLEAN.replace("true", "Yes").replace("false", "no"),
    "ids that look like comments": CLEAN.replace("bob", "#1"),
    "ids that differ past a float": CLEAN.replace("bob", str(10**20)).replace(
        "ann", str(10**20 + 1)
    ),
    "ids with zeros in front": CLEAN.replace("bob", "007").replace("ann", "7"),
    "day first": dated("%d/%m/%Y"),
    "month first": dated("%-m/%-d/%y %I:%M %p"),
    "month names": dated("%b %d, %Y"),
    "time zones": dated("%Y-%m-%dT00:00:00+02:00"),
    "as a spreadsheet abbreviates them": dated("%d-%b-%y"),
    "as the date command writes them": dated("%a %b %d %H:%M:%S %Y"),
    "two-digit years": dated("%m-%d-%y"),
    "month and year": dated("%m-%Y"),
    "months as numbers": dated("%-m"),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_files_as_people_save_them(read, spelling):
    assert steps(read(SPELLINGS[spelling])) == STEPS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            CLEAN.replace("reward", "paid"),
            r"no column 'reward'.*\['user', 'month', 'state', 'paid'",
        ),
        ("a,b,c,d,e\n" + CLEAN, "title above the header"),
        (dated("%d/%m/%Y").replace("30/09", "09/30"), "row 3.*dates of one form"),
        (dated("%b %d"), "row 0.*dates of one form"),
        (CLEAN.replace("12.25", ""), "column 'reward', row 2: the value is missing"),
        (CLEAN.replace("12.25", "$12"), r"column 'reward', row 2.*'\$12'"),
        (CLEAN.replace("12.25", '"1,250"').replace("9.5", "9"), "row 2.*thousands.*'1,250'"),
        (CLEAN.replace("12.25", "1.250").replace("9.5", "9"), "row 2.*thousands.*'1.250'"),
        (CLEAN.replace("12.25", "12,25"), "too many fields|cannot read"),
        (CLEAN.replace("true", "maybe"), "column 'left', row 1.*'maybe'"),
        (CLEAN.replace("02-29", "11-29"), "column 'left', row 1.*later step.*row 2"),
        (CLEAN.replace("2024-09-30", "Sept"), "column 'month', row 3.*'Sept'"),
        (dated("%m/0%w/%Y").replace("/00/", "/07/"), "day or the month"),
        (dated("%d-%m-%y"), "day or the month"),
        (dated("%Y.%-m"), "day or the month"),
        (CLEAN.replace("bob", "1.1").replace("ann", "1.10"), "both '1.1' and '1.10'"),
        (CLEAN.replace("bob", "NA").replace("ann", "1"), "'user', row 0: the value is missing"),
        (CLEAN.replace("paid,2", "Paid,2"), "both 'paid' and 'Paid'"),
        (CLEAN.replace("paid,2", ",2"), "column 'state', row 1"),
        (CLEAN.splitlines()[0], "no rows"),
    ],
)
def test_what_is_unclear_is_named(read, text, message):
    with pytest.raises(ValueError, match=message):
        read(text)


@pytest.mark.parametrize(
    ("cells", "rewards"),
    [
        (["1,200.50", "3", "1,200", "1.250"], [1200.5, 3, 1200, 1.25]),
        (["1.200,50", "3", "1.200", "1,250"], [1200.5, 3, 1200, 1.25]),
        (["1,200,000", "1,200"], [1_200_000, 1200]),
        (["1.200.000", "1.200"], [1_200_000, 1200]),
        (["1 200,5", "0,250"], [1200.5, 0.25]),
        (["−1,5", "2"], [-1.5, 2]),
        (["−1,200", "2"], None),
        ([1.125, "9,5"], [1.125, 9.5]),
        (["1.234", "5"], [1.234, 5]),
        (["1,200", "5"], None),
        (["1,200", "9.5"], None),
        (["1.200", "9,5"], None),
        (["1,200", "1.200"], None),
        (["1,200.50", "9,5"], None),
        (["1,200.50", "1.200,50"], None),
        (["12,00.5", "1"], None),
    ],
    ids=str,
)
def test_a_column_must_show_what_its_commas_and_points_mean(tmp_path, cells, rewards):
    (path := tmp_path / "log.csv").write_text(
        "state,reward\n" + "".join(f'a,"{x}"\n' for x in cells)
    )
    table = {"state": ["a"] * len(cells), "reward": cells}
    for source in (path, table) if isinstance(cells[0], str) else (table,):
        if rewards is None:
            with pytest.raises(ValueError, match=r"column 'reward', row \d: .*, got '"):
                read_log(source)
        else:
            assert read_log(source).columns()["reward"].tolist() == rewards


def test_a_dict_of_columns_needs_no_pyarrow(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    header, *rows = (line.replace('"', "").split(",") for line in dated("%d/%m/%Y").splitlines())
    assert (
        steps(read_log(dict(zip(header, zip(*rows, strict=True), strict=True)), **OPTIONS)) == STEPS
    )


@pytest.fixture
def frame(tmp_path):
    (tmp_path / "clean.csv").write_text(CLEAN)
    return pd.read_csv(tmp_path / "clean.csv").set_index(np.arange(5)[::-1])


def test_tables(frame):
    polars, arrow = map(pytest.importorskip, ("polars", "pyarrow"))
    times = pd.to_datetime(frame["month"])
    tables = [frame, frame.to_dict("list"), polars.DataFrame(frame.to_dict("list")).lazy()]
    tables += [arrow.Table.from_pandas(frame), frame.convert_dtypes(), frame.astype("category")]
    tables += [frame.assign(month=x) for x in (times, times.dt.date, times.dt.tz_localize("UTC"))]
    tables.append(frame.set_index(["user", "month"]))
    for table in tables:
        assert steps(read_log(table, **OPTIONS)) == STEPS


def test_kinds_of_file_and_globs(frame, tmp_path):
    frame.to_json(tmp_path / "log.JSONL", orient="records", lines=True)
    times = pd.to_datetime(frame["month"]).dt.tz_localize("UTC")
    frame.assign(month=times).to_parquet(tmp_path / "log.parquet")
    (tmp_path / "log.csv.gz").write_bytes(gzip.compress(CLEAN.encode()))
    frame[:2].to_csv(tmp_path / "part-1.tsv", sep="\t")
    frame[2:].iloc[:, ::-1].to_csv(tmp_path / "part-2.tsv", sep="\t")
    for name in ("log.JSONL", "log.parquet", "log.csv.gz", "part-*.tsv"):
        assert steps(read_log(tmp_path / name, **OPTIONS)) == STEPS


def test_json_dates_are_not_guessed(read):
    rows = [
        {"user": 1, "month": day, "state": 0, "reward": 1, "left": False}
        for day in ("01-02-2024", "02-01-2024")
    ]
    with pytest.raises(ValueError, match="day or the month"):
        read("\n".join(map(json.dumps, rows)), "log.jsonl")


def test_without_a_time_files_come_in_the_order_of_their_numbers(tmp_path):
    for number in (10, 2):
        (tmp_path / f"part-{number}.csv").write_text(f"state,reward\n{number},1\n")
    assert read_log(f"{tmp_path}/*.csv").columns()["state"].tolist() == [2, 10]


def test_paths_and_names_are_data(read):
    name = "x\"'); DROP TABLE t; --"
    text = CLEAN.replace("reward", '"' + name.replace('"', '""') + '"')
    assert steps(read(text, "it's [1]*.csv", reward=name)) == STEPS
    with pytest.raises(FileNotFoundError, match="s3://"):
        read_log("s3://bucket/log.parquet")
    with pytest.raises(ValueError, match=r"\.parquet.*'\.xlsx'"):
        read(CLEAN, "log.xlsx")


def test_several_columns_and_actions(read):
    text = "a,b,x,y,x2,y2,Action,reward\n1,1,0,u,1.0,v,go,1\n1,2,0,u,,,stay,5\n1,1,1,v,,,go,2\n"
    names = {"state": ["x", "y"], "next_state": ["x2", "y2"], "episode": ["a", "b"], "time": None}
    run = read(text, **names, terminated=True)
    assert {s: e.value for s, e in run.estimate(1).items()} == {(0, "u"): 4, (1, "v"): 2}
    assert run.action_values(1)[(0, "u"), "stay"].value == 5


def test_how_episodes_ended_is_never_guessed():
    log = {"episode": [1, 1, 2], "state": ["a", "b", "a"], "reward": [1, 2, 1]}
    with pytest.raises(ValueError, match=r"terminated=True.*terminated=False"):
        read_log(log)
    assert read_log(log, terminated=True).estimate(1).start.value == 2
    assert math.isnan(read_log(log, terminated=False).estimate(1).start.value)
    assert read_log(log | {"Terminated": [0, 1, 0]}).estimate(1).start.value == 3


@pytest.mark.parametrize("estimator", ["loop", "model"])
def test_customers_who_are_still_active(estimator):
    log = read_log(
        zoo.customers(np.random.default_rng(0), 20_000), episode="user", terminated="left"
    )
    result = log.estimate(1, estimator=estimator, confidence=SURE)
    assert list(result) == [0, 1, 2] and codes(result) == ["beyond_episodes"]
    assert "87% is extrapolated" in result.notes[0]
    for state, truth in enumerate(zoo.CUSTOMER_VALUES):
        assert_covers(result[state], truth)
        assert result[state].half_width < truth / 2


def test_a_stop_goes_on_as_its_own_action_does():
    log = {
        "episode": [1, 1, 2, 2, 3],
        "state": ["a", "good", "a", "bad", "a"],
        "action": ["x", "-", "y", "-", "x"],
        "reward": [0, 6, 0, 0, 0],
        "terminated": [0, 1, 0, 1, 0],
    }
    run = read_log(log)
    assert run.estimate(1).start.value == run.action_values(1).values.start.value == 4


def test_a_log_too_large_for_memory_is_merged_from_parts():
    log = pd.DataFrame(zoo.customers(np.random.default_rng(0), 600))
    whole, options = LoopEstimator(1), {"episode": "user", "terminated": "left"}
    for _, part in log.groupby(log["user"] % 3):
        read_log(part, **options).estimate(1, estimator=(own := LoopEstimator(1)))
        whole.merge(own)
    read_log(log, **options).estimate(1, estimator=(at_once := LoopEstimator(1)))
    assert values_of(whole) == pytest.approx(values_of(at_once))


@pytest.mark.parametrize("nothing", [None, math.nan, pd.NA])
def test_a_terminating_row_needs_no_next_state(nothing):
    estimator = LoopEstimator(1)
    estimator.update_batch([0, 1], [1, 2], pd.Series([1, nothing]), [False, True])
    estimator.update(0, 5, nothing, terminated=True)
    assert values_of(estimator) == {0: 4, 1: 2}
    with pytest.raises(ValueError, match="next_states, row 0"):
        estimator.update_batch([0], [1], [nothing], truncated=[True])


def test_the_command_line(read, tmp_path, capsys):
    expected = read(CLEAN).estimate(0.5)
    line = f"log {tmp_path}/log.csv --episode user --time month --gamma 0.5 --terminated"
    assert main(f"{line} left --json --plot {tmp_path}/a.png".split()) == 0
    assert (
        json.loads(capsys.readouterr().out) == expected.to_dict() and (tmp_path / "a.png").exists()
    )
    assert main(f"{line} TRUE".split()) == 0 and "'trial'" in capsys.readouterr().out
    assert main(f"{line} gone".split()) == 2 and "no column 'gone'" in capsys.readouterr().err


@pytest.mark.parametrize(("a", "b"), [(1, 2), ("a", "b")])
def test_missing_next_states_in_any_form(tmp_path, a, b):
    arrow = pytest.importorskip("pyarrow")
    (tmp_path / "r.csv").write_text(f"state,next_state,reward\n{a},{b},1\n{b},NA,1\n")
    after = arrow.array([b, None]).dictionary_encode()
    for source in (
        tmp_path / "r.csv",
        arrow.table({"state": [a, b], "next_state": after, "reward": [1, 1]}),
    ):
        assert read_log(source).columns()["next_state"].tolist() == [b, None]


def test_json_values_of_mixed_type(tmp_path):
    rows = [
        {"state": 1, "next_state": 2, "reward": 1},
        {"state": 2, "next_state": "end", "reward": 1},
    ]
    (tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with pytest.warns(UserWarning, match="one episode"):
        run = read_log(tmp_path / "log.jsonl", terminated=True)
    assert run.columns()["next_state"].tolist() == [2, "end"]


def test_the_order_of_the_rows_changes_nothing():
    log = pd.DataFrame(zoo.customers(np.random.default_rng(0), 3000))
    log = log.assign(time=log.groupby("user").cumcount(), user=log["user"].astype(str))
    runs = [
        read_log(x, episode="user", time="time", terminated="left")
        for x in (log, log.sample(frac=1, random_state=0))
    ]
    assert runs[0].estimate(1).to_dict() == runs[1].estimate(1).to_dict()
