"""Every line of a log is blank, a step, or an error that names it, in whichever form it comes."""

import csv
import gzip
import json
import os
import random
import re
import signal
import threading
from datetime import datetime, timedelta
from decimal import Decimal

import pandas as pd
import pytest

from gym_loop import read_log

arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
polars = pytest.importorskip("polars")

COLUMNS = ["episode", "time", "state", "action", "reward", "terminated", "remark"]
NAMES = [
    [0, 1, 2, -3],
    [2**62, 2**62 + 1, 2**62 + 2, 2**62 + 3],
    [0.5, 1.25, 1e-7, 0.1 + 0.2],
    ["007", "7", "07", "a"],
    ["a,b", 'say "hi"', "two\nlines", "tab\tand;bar|"],
    ["#1", "é", "日本", "back\\slash"],
    ["2024-01-31", "28-01-24", "10:00", "(14, 3, 0)"],
]
CLOCKS = [
    lambda i: i - 3,
    lambda i: i / 8,
    lambda i: 2**62 + i,
    lambda i: f"{datetime(2023, 12, 30) + timedelta(hours=9 * i)}",
    lambda i: f"2024-01-31T00:00:00.{i:09}",
    lambda i: f"1700000000.{i:012}",
]


def random_log(rng):
    """Shuffled rows, and the steps that they stand for, in order."""
    ids, states, actions, clock = *(rng.choice(NAMES) for _ in range(3)), rng.choice(CLOCKS)
    rows, steps = [], []
    for episode in sorted(ids):
        visits = rng.choices(states, k=rng.randint(2, 6))
        if "007" in states:
            visits[0] = "007"  # Without it, a CSV could hold nothing but the number 7.
        ends = rng.random() < 0.5
        for i, (state, after) in enumerate(zip(visits, [*visits[1:], None], strict=True)):
            action, reward = actions[len(rows) % 4], rng.choice([0.0, -2.5, rng.random(), 1e20])
            last, remark = after is None, rng.choice([None, "x", 'a "b", c'])
            cells = (episode, clock(i), state, action, reward, last and ends, remark)
            rows.append(dict(zip(COLUMNS, cells, strict=True)))
            steps.append((state, reward, after, last and ends, last and not ends, action))
    rng.shuffle(rows)
    return rows, steps


def write_csv(path, rows, rng):
    """Like the other writers, it gives the words that would name each row in an error."""
    columns, places = rng.sample(COLUMNS, len(COLUMNS)), []
    quoting, end = rng.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]), rng.choice(["\n", "\r\n"])
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, delimiter=rng.choice(",;\t|"), quoting=quoting)
        file.write(rng.choice(["", "\ufeff", "A title" + end]))
        writer.writerow(columns)
        for row in rows:
            file.write(rng.choice(["", "", end, "   " + end]))
            file.flush()
            places.append(f"{path}, line {len(path.read_bytes().splitlines()) + 1}:")
            writer.writerow([row[name] for name in columns])
    return places


def write_jsonl(path, rows, rng):
    lines, places = [], []
    for row in rows:
        lines += [" "] * rng.randrange(2)
        pairs = [pair for pair in row.items() if pair[1] is not None or rng.random() < 0.5]
        lines.append(json.dumps(dict(rng.sample(pairs, len(pairs))), ensure_ascii=False))
        places.append(f"{path}, line {len(lines)}:")
    path.write_bytes(rng.choice(["\n", "\r\n"]).join(lines).encode())
    return places


def write_parquet(path, rows, rng):
    parquet.write_table(arrow.Table.from_pylist(rows), path, row_group_size=rng.randint(1, 9))
    return [f"{path}: column '*', row {i}:" for i in range(len(rows))]


WRITERS = {"csv": write_csv, "jsonl": write_jsonl, "parquet": write_parquet}


def in_every_form(rows, rng, folder):
    """Sources of the rows, with the words that would name each row."""
    places = [f"column '*', row {i}:" for i in range(len(rows))]
    yield {name: [row[name] for row in rows] for name in COLUMNS}, places
    yield pd.DataFrame({name: pd.array([row[name] for row in rows]) for name in COLUMNS}), places
    yield polars.DataFrame(rows), places
    yield arrow.Table.from_pylist(rows), places
    for ending, write in WRITERS.items():
        bounds = [0, *sorted(rng.sample(range(1, len(rows)), rng.randrange(3))), len(rows)]
        places = []
        for i in range(len(bounds) - 1):
            places += write(folder / f"{i}.{ending}", rows[bounds[i] : bounds[i + 1]], rng)
        yield folder / f"*.{ending}", places


def listed(run):
    return list(zip(*(column.tolist() for column in run.columns().values()), strict=True))


@pytest.mark.parametrize("seed", range(60))
def test_the_same_rows_are_the_same_steps_in_every_form(seed, tmp_path):
    rows, steps = random_log(rng := random.Random(seed))
    for _ in range(rng.randrange(3)):
        rows.insert(rng.randrange(len(rows)), dict.fromkeys(COLUMNS))
    for source, _ in in_every_form(rows, rng, tmp_path):
        assert listed(read_log(source, time="time")) == steps, source


@pytest.mark.parametrize("seed", range(60))
def test_a_row_with_a_hole_is_named_in_every_form(seed, tmp_path):
    rows, _ = random_log(rng := random.Random(seed))
    bad = rng.randrange(len(rows))
    holes = rng.choice([*([name] for name in COLUMNS[:-1]), COLUMNS[:-1]])
    rows[bad] |= dict.fromkeys(holes) | {"remark": "not blank"}
    for source, places in in_every_form(rows, rng, tmp_path):
        place = re.escape(places[bad]).replace(r"'\*'", r"'\w+'")
        # A JSON file of that row alone may not have the column at all.
        lacking = "|" + re.escape(places[bad].split(",")[0] + " has no column")
        with pytest.raises(ValueError, match=place + lacking):
            read_log(source, time="time")


HEADER, ROW = "episode,state,reward\n", "1,a,1\n"
OBJECT = '{"episode": 1, "state": "a", "reward": 1}\n'
DAMAGE = {
    "csv": [
        "1,a,1,x\n",
        "1,a\n",
        "Total\n",
        HEADER,
        HEADER[:-1] + ",note\n",
        '1,"a,1\n',
        "1;a;1\n",
    ],
    "jsonl": [
        OBJECT[:20] + "\n",
        "[1, 2]\n",
        "7\n",
        "oops\n",
        '{"event": "start"}\n',
        OBJECT[:-2] + ', "reward": 2}\n',
    ],
}


@pytest.mark.parametrize(("kind", "damage"), [(x, line) for x in DAMAGE for line in DAMAGE[x]])
@pytest.mark.parametrize("above", [0, 1, 700, 3000])
def test_a_damaged_line_is_named_wherever_it_stands(tmp_path, kind, damage, above):
    header, row = (HEADER, ROW) if kind == "csv" else ("", OBJECT)
    (tmp_path / f"one.{kind}").write_text(header + row)
    (tmp_path / f"two.{kind}").write_text(header + row * above + damage + row * 2)
    with pytest.raises(ValueError, match=f"two.{kind}, line {above + 1 + bool(header)}:"):
        read_log(tmp_path / f"*.{kind}", terminated=True)


@pytest.fixture
def read(tmp_path):
    def read(content, name="log.csv", **options):
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        if isinstance(content, dict):
            parquet.write_table(arrow.table(content), path)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_log(path, **{"terminated": True} | options)

    return read


def states(run):
    return run.columns()["state"].tolist()


def test_rows_above_a_header_are_not_taken_for_a_title(read):
    with pytest.raises(ValueError, match=r"log\.csv has no column 'state'.*needs a header"):
        read(ROW * 2)
    for above in (ROW, "episode,state\n1,a\n"):
        with pytest.raises(ValueError, match="line 1: this looks like a row"):
            read(above + HEADER + ROW)
    with pytest.warns(UserWarning, match="line 1 has several fields"):
        read(ROW * 2 + "episode,state,reward,note\n1,a,1,x\n")


def test_stray_quotes_do_not_swallow_rows_silently(read):
    with pytest.warns(UserWarning, match="line 2: quotes make one row of 3 lines"):
        read('episode,state,reward,note\n1,a,1,"\n2,a,1,x\n3,a,1,"\n')


@pytest.mark.parametrize("below", ["", "2,b,1,x\n", '2,b,1,"x"\n3,b,1,y'])
def test_an_open_quote_in_the_last_column_is_named(read, below):
    with pytest.raises(ValueError, match=r"line 3: cannot read the row.*close each quote"):
        read('episode,state,reward,note\n0,a,1,x\n1,a,1,"oops\n' + below)


@pytest.mark.parametrize(
    "text",
    [
        HEADER + "1,a,1\r\n2,b,1\r",
        HEADER + "1,a,1,\n2,b,1,\n",
        "Customers,,\n,,\n" + HEADER + "1,a,1\n2,b,1",
        'episode, note, state, reward\n1, "x, y", "a", 1\n2, "", "b", 1\n',
        "episode,state,reward,\n1,a,1\n2,b,1\n",
        HEADER + '1, "a" ,1\n2,"b",1\n',
        'episode,state,reward,note\n1,a,1,"\\"x\\", y"\n2,b,1,\n',
        "episode,state,reward,episode\n1,a,1,1\n2,b,1,2\n",
        "episode,State,state,reward\n1,x,a,1\n2,y,b,1\n",
        ",episode,state,reward\n0,1,a,1\n1,,,\n2,2,b,1\n",
        f"episode,state,reward,note\n1,a,1,{'x' * 200_000}\n2,b,1,\n",
    ],
    ids=lambda text: text[:50],
)
def test_dialects(read, text):
    assert states(read(text)) == ["a", "b"]


def test_the_column_that_is_named_exactly_is_read(read):
    columns = {"episode": [1], "state": ["a"], "Reward": [1], "reward": [2]}
    line = json.dumps({name: column[0] for name, column in columns.items()})
    for content, name in [(columns, "reward=9/log.parquet"), (line, "log.jsonl")]:
        for reward in ("reward", "Reward"):
            assert read(content, name, reward=reward).columns()["reward"] == columns[reward]
    with pytest.raises(ValueError, match="fits several columns"):
        read("episode,state,reward,reward\n1,a,1,2\n")


def test_a_folder_gives_a_column_that_the_file_lacks(read):
    assert states(read({"episode": [1], "reward": [1]}, "state=3/log.parquet")) == [3]


def test_digits_and_types_are_kept(read):
    large = [10**30, 10**30 + 1]
    columns = {"episode": list(map(Decimal, large)), "reward": [Decimal("0.5")] * 2}
    run = read(columns | {"state": columns["episode"]}, "log.parquet")
    assert states(run) == large and run.episodes()["return"].tolist() == [0.5, 0.5]

    times = arrow.array([10**18 + 1, 10**18], arrow.timestamp("ns", "UTC"))
    columns = {"episode": [1, 1], "time": times, "state": ["b", "a"], "reward": [0, 0]}
    assert states(read(columns, "log.parquet", time="time")) == ["a", "b"]
    table = arrow.table(columns).to_pandas()
    assert states(read_log(table, time="time", terminated=True)) == ["a", "b"]

    given = [[1, "1", 2.5, True], [10**30, "x", 0, 0]]
    rows = [{"episode": 1, "state": state, "reward": 0} for state in given]
    for text in ("\n".join(map(json.dumps, rows)), json.dumps(rows, indent=2)):
        assert states(read(text, "log.json")) == list(map(tuple, given))

    close = ["0.10000000000000000001", "0.10000000000000000002"]
    assert states(read(HEADER + "".join(f"1,{x},0\n" for x in close))) == close


@pytest.mark.parametrize(
    "given",
    [
        [2**53 + 1, 0.5, 2**53],
        [2**64 + 1, 2**64],
        ["2024-01-31", "2024-02-01"],
        [["2024-01-31"], ["2024-02-01"]],
        [[2**53 + 1, 0.5], [2**53, 0.5]],
        [{"x": 1}, {"y": 1}],
    ],
    ids=str,
)
def test_json_values_are_as_they_were_written(read, given):
    rows = [{"episode": 1, "state": state, "reward": 0} for state in given]
    expected = states(read_log(pd.DataFrame(rows, dtype=object), terminated=True))
    assert len(set(expected)) == len(given)
    for first in ("", '{"state": null}\n', "{}\n", "null\n"):
        assert states(read(first + "\n".join(map(json.dumps, rows)), "log.jsonl")) == expected


def test_json_fields_may_come_late_or_change_type(read):
    many = OBJECT * 30_000  # More than one of Arrow's blocks.
    late = '{"episode": 2, "state": "b", "reward": 0.5, "note": 1}\n'
    for last in (late, late + late.replace("1}", '"x", "note": 2}')):
        assert read(many + last, "log.jsonl").columns()["reward"][-1] == 0.5
    with pytest.raises(ValueError, match="line 1: column 'action', row 0: the value is missing"):
        read(many + late.replace("note", "Action"), "log.jsonl")


def test_two_spellings_of_a_name(read, tmp_path):
    with pytest.warns(UserWarning, match="line 2.*both 1 and '1'"):
        read(OBJECT + OBJECT.replace("1,", '"1",', 1), "log.jsonl")
    with pytest.warns(UserWarning, match="line 2.*both 'a' and 'A'"):
        read(OBJECT + OBJECT.replace('"a"', '"A"'), "log.jsonl")
    read({"episode": [1], "state": [7], "reward": [1]}, "1.parquet")
    read({"episode": ["1", "x"], "state": [8, 9], "reward": [1, 1]}, "2.parquet")
    run = read_log(tmp_path / "*.parquet", terminated=True)
    assert run.episodes()["length"].tolist() == [2, 1]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_encodings(read, encoding):
    for name, text in [
        ("a.csv", HEADER + ROW + "2,é,1\n"),
        ("a.jsonl", 2 * OBJECT + OBJECT.replace('"a"', '"é"')),
    ]:
        assert states(read(text.encode(encoding), name, encoding=encoding))[-1] == "é"
        line = 1 if encoding == "utf-16" else 3
        with pytest.raises(
            ValueError, match=f"{name}, line {line}: .*not text in utf-8.*encoding="
        ):
            read(text.encode(encoding), name)
    with pytest.raises(ValueError, match="got 'ansii'"):
        read(HEADER + ROW, encoding="ansii")


def test_compressed_and_damaged_files(read):
    text = (HEADER + ROW).encode()
    assert len(read(arrow.compress(text, "zstd", asbytes=True), "log.csv.zst")) == 1
    for content, name in [(gzip.compress(text)[:-9], "a.csv.gz"), (text, "a.parquet")]:
        with pytest.raises(ValueError, match=f"cannot read .*{name}"):
            read(content, name)


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
@pytest.mark.parametrize("name", ["log.csv", "log.jsonl", "log.parquet"])
def test_ctrl_c_is_a_keyboard_interrupt(read, tmp_path, name):
    n = 100_000
    columns = {"episode": [1] * n, "state": ["a"] * n, "reward": [1] * n}
    contents = {"log.csv": HEADER + ROW * n, "log.jsonl": OBJECT * n, "log.parquet": columns}
    read(contents[name], name)
    timer = threading.Timer(0.02, os.kill, (os.getpid(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        timer.start()
        for _ in range(1000):
            read_log(tmp_path / name, terminated=True)
