import json
import os
import random
import subprocess
import sys
import time
import zipfile

import openpyxl
import pyarrow.parquet as pq
import pytest

from forge import RowFile, SetupError, Source
from forge_plugins import forge_readers, forge_writers

PIECES = [*"ab7,;|\"'\t\n\r \\<&é中😀\x00\x1b\x85\u2028\uffff", "_x0041_", "_x0041", "NA", "{{ 7*7 }}"]


@pytest.fixture
def write(tmp_path):
    def write(kind, rows):
        spool, path = tmp_path / "spool", tmp_path / f"out.{kind}"
        spool.write_text("".join(json.dumps(row) + "\n" for row in rows))
        forge_writers()[kind]().write(RowFile(spool), path)
        return path

    return write


def read(path):
    return list(forge_readers()[path.suffix[1:]]().rows(Source(path, path.name)))


def random_text(rng):
    return rng.choice("a0é") + "".join(rng.choices(PIECES, k=rng.randrange(8)))


def random_value(rng, depth=0):
    values = [None, True, rng.randrange(-9, 9), 2**70, rng.random(), random_text(rng)]
    if depth < 2:
        values += [[random_value(rng, depth + 1) for _ in range(rng.randrange(3))]] * 4
        values += [{"k": random_value(rng, depth + 1)}] * 4
    return rng.choice(values)


@pytest.mark.parametrize("kind", ["csv", "tsv", "xlsx", "parquet", "jsonl"])
def test_text_survives(write, kind):
    rng = random.Random(1)
    for _ in range(40):
        names = ["id", "Ticket Text", "é"][: rng.randint(1, 3)]
        rows = [{name: random_text(rng) for name in names} for _ in range(rng.randint(1, 6))]
        assert read(write(kind, rows)) == rows


@pytest.mark.parametrize("kind", ["parquet", "jsonl"])
def test_nested_and_mixed_values_survive(write, kind):
    rng = random.Random(2)
    for _ in range(40):
        rows = [{name: random_value(rng) for name in "abcdef"} | {"g": {}} for _ in range(rng.randint(1, 4))]
        assert read(write(kind, rows)) == rows


@pytest.mark.parametrize("kind", ["csv", "xlsx"])
def test_output_rows_are_flattened(write, kind):
    error = {"step": "triage", "code": "OVERFLOW", "message": "too long"}
    failed = {"row": 1, "status": "failed", "error": error, "checks": {}, "matrix": {"m": "x"}, "steps": {}}
    ok = failed | {"status": "ok", "error": None, "checks": {"right": "yes"}, "steps": {"triage": {}}}
    rows = [
        {"triage.topic": "mine", "triage": None, "_forge": failed},
        {"triage.topic": "mine", "triage": {"topic": "café", "tags": ["a"]}, "late": "z", "_forge": ok},
    ]
    assert [list(row.items()) for row in read(write(kind, rows))] == [
        [
            ("triage.topic", "mine"),
            ("triage.topic (2)", topic),
            ("triage.tags", tags),
            ("late", late),
            ("_forge.status", status),
            ("_forge.error", message),
            ("_forge.checks.right", check),
            ("_forge.matrix.m", "x"),
        ]
        for topic, tags, late, status, message, check in [
            ("", "", "", "failed", "triage: OVERFLOW: too long", ""),
            ("café", '["a"]', "z", "ok", "", "yes"),
        ]
    ]


def test_a_key_that_holds_both_text_and_objects_keeps_both(write):
    rows = [{"a": "x"}, {"a": {"b": 1}}]
    assert read(write("csv", rows)) == [{"a": "x", "a.b": ""}, {"a": "", "a.b": "1"}]


@pytest.mark.parametrize("kind", ["csv", "parquet"])
def test_objects_with_ever_new_keys_stay_in_one_column(write, kind):
    rows = [{"a": {f"k{n}": n}} for n in range(300)]
    assert read(write(kind, rows))[-1] == {"a": '{"k299":299}' if kind == "csv" else {"k299": 299}}


def test_csv_cells_are_never_formulas(write):
    path = write("csv", [{"=h": value} for value in ["=1+1", "+1", "-x", "@a", "\tb", "-5", -5, "-1+1"]])
    cells = ["\ufeff'=h", "'=1+1", "'+1", "'-x", "'@a", "'\tb", "-5", "-5", "'-1+1", ""]
    assert path.read_bytes().decode().split("\r\n") == cells


def test_xlsx_cell_types(write):
    path = write("xlsx", [{"a": value} for value in ["=1+1", "#N/A", -5, 0.1 + 0.2, 10**15 + 1, True]])
    cells = [(cell.value, cell.data_type) for cell in openpyxl.load_workbook(path).active["A"][1:]]
    numbers = [(-5, "n"), (0.1 + 0.2, "n")]
    assert cells == [("=1+1", "s"), ("#N/A", "s"), *numbers, ("1000000000000001", "s"), (True, "b")]


def test_xlsx_limits_lose_nothing(write, monkeypatch):
    longest = [{"a": "\x01" * 32_767}]
    assert read(write("xlsx", longest)) == longest
    with pytest.raises(SetupError, match=r"'a' in row 1 has 32,768 .*\.jsonl"):
        write("xlsx", [{"a": "😀" * 16_384}])
    monkeypatch.setattr("forge_plugins.formats.xlsx.MAX_ROWS", 3)
    with pytest.raises(SetupError, match="3 rows"):
        write("xlsx", [{"a": 1}] * 3)


def test_parquet_types_come_from_all_rows(write, monkeypatch):
    monkeypatch.setattr("forge_plugins.formats.parquet.GROUP_BYTES", 100)
    rows = [{"n": 1, "o": None, "mixed": 1}] * 20 + [{"n": 0.5, "o": {"tags": ["a"]}, "mixed": "1"}]
    path = write("parquet", rows)
    assert pq.ParquetFile(path).num_row_groups > 1
    assert pq.read_table(path).to_pylist()[-1] == {"n": 0.5, "o": {"tags": ["a"]}, "mixed": '"1"'}
    assert read(path) == rows


@pytest.mark.parametrize("kind", ["csv", "xlsx", "parquet", "jsonl"])
def test_no_rows(write, kind):
    assert read(write(kind, [])) == []


WRITE_AT = """
import datetime, pathlib, sys, time

moment, localtime, gmtime = float(sys.argv[1]), time.localtime, time.gmtime
time.time = lambda: moment
time.localtime = lambda seconds=None: localtime(moment if seconds is None else seconds)
time.gmtime = lambda seconds=None: gmtime(moment if seconds is None else seconds)

import pyarrow.parquet  # Its C code needs the real class.

class Datetime(datetime.datetime):
    @classmethod
    def now(cls, tz=None):
        return cls.fromtimestamp(moment, tz)

datetime.datetime = Datetime

from forge import RowFile
from forge_plugins import forge_writers

for kind, writer in forge_writers().items():
    writer().write(RowFile(pathlib.Path("../spool")), pathlib.Path(f"out.{kind}"))
"""


def test_the_same_rows_give_the_same_bytes_whatever_the_clock_and_hash_seed(tmp_path):
    rows = [{"a": {"b": 1, "c": ["x"]}}, {"a": dict.fromkeys("defghijk", 2), **dict.fromkeys("lmnopq", "y")}]
    (tmp_path / "spool").write_text("".join(json.dumps(row) + "\n" for row in rows))

    def written(moment, seed, zone):
        (folder := tmp_path / seed).mkdir()
        env = os.environ | {"PYTHONHASHSEED": seed, "TZ": zone}
        subprocess.run([sys.executable, "-c", WRITE_AT, str(moment)], cwd=folder, env=env, check=True)
        return {path.suffix[1:]: path.read_bytes() for path in folder.iterdir()}

    first = written(1_000_000_000, "1", "UTC0")
    assert first.keys() == forge_writers().keys()
    assert first == written(2_000_000_001, "2", "JST-9")


def test_xlsx_holds_no_current_time(write):
    with zipfile.ZipFile(write("xlsx", [{"a": 1}])) as archive:
        assert {part.date_time[0] for part in archive.infolist()} == {1980}
        assert f">{time.gmtime().tm_year}-" not in archive.read("docProps/core.xml").decode()
