"""Input past a limit is refused with its cause, and every limit is in the manual."""

import json
import re
import zipfile
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from forge import CallError, Source, UsageError, limits, load_yaml
from forge.steps.answers import AnswerSchema, Miss
from forge_plugins import forge_readers

MANUAL = (Path(__file__).parents[2] / "docs/reference/limits.md").read_text()
SLOW, BAIT = "^(a|aa)+$", "a" * 80 + "!"
DRAFT = {"$schema": "https://json-schema.org/draft/2020-12/schema"}


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(limits, "PATTERN_SECONDS", 0.02)
    monkeypatch.setattr(limits, "SCHEMA_SECONDS", 0.02)


def test_every_limit_is_in_the_manual_with_its_value():
    for name, value in vars(limits).items():
        if name.isupper() and name != "MB":
            lines = [line for line in MANUAL.splitlines() if f"`{name}`" in line]
            sizes = [f"{value / limits.MB:g} MB", f"{value / 1024:g} KB", f"{value / 1024 / limits.MB:g} GB"]
            spellings = "|".join([*sizes, f"{value:,} bytes"] if name.endswith("BYTES") else [f"{value:,}"])
            assert lines, name
            assert all(re.search(rf"(?<![\d,])({spellings})(?!,?\d)", line) for line in lines), name


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ 9 ** (9 ** 9) }}", "4,000 digits"),
        ("{% for _ in range(99) %}{% set n.i = n.i * n.i %}{% endfor %}", "4,000 digits"),
        ("{% for _ in range(99) %}{% set n.s = n.s ~ n.s %}{% endfor %}", "more than 10,000 characters"),
        ("{% for _ in range(99) %}{% set n.s = n.s + n.s %}{% endfor %}", "longer than 10,000"),
        ("{% set s %}{% for _ in range(99) %}{{ 'x' * 999 }}{% endfor %}{% endset %}", "10,000 characters"),
        ("{{ (['x' * 999] * 99) | length }}", "longer than 10,000"),
        ("{{ range(99) | join('x' * 999) | length }}", "10,000 characters"),
        ("{% for _ in range(999) %}{% for _ in range(999) %}{% endfor %}{% endfor %}", "loop passes"),
        ("{% macro f(d) %}{{ f(d - 1) ~ f(d - 1) if d }}{% endmacro %}{{ f(40) }}", "loop passes"),
        (f"{{{{ '{BAIT}' | matches('{SLOW}') }}}}", "took over"),
        (f"{{{{ '{BAIT}' | extract('{SLOW}', last=true) }}}}", "took over"),
    ],
)
def test_a_runaway_template_fails_its_row(run, fake_server, monkeypatch, impatient, template, cause):
    monkeypatch.setattr(limits, "RENDERED_CHARS", 10_000)
    monkeypatch.setattr(limits, "TEMPLATE_PASSES", 2_000)
    steps = {"s": {"prompt": "{% set n = namespace(s='x', i=3) %}" + template}}
    error = run(f"steps: {json.dumps(steps)}", fake_server()).rows[0]["_forge"]["error"]
    assert (error["code"], cause in error["message"]) == ("TEMPLATE", True), error


def doubling(depth):
    levels = {f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(depth)}
    return {"$ref": "#/$defs/d0", "$defs": levels | {f"d{depth}": {}}}


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"pattern": SLOW}, BAIT),
        ({"patternProperties": {SLOW: {}}}, {BAIT: 1}),
        ({"additionalProperties": False, "patternProperties": {SLOW: {}}}, {BAIT: 1}),
        (DRAFT | {"pattern": SLOW, "items": {"$ref": "#"}}, [BAIT]),
        (doubling(40), 1),
    ],
)
def test_a_slow_schema_check_is_cut_off(impatient, schema, value):
    with pytest.raises(CallError, match="against the schema took over"):
        AnswerSchema(schema).parse(json.dumps(value))


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"pattern": r"\d{3}"}, "a123", "a12"),
        ({"patternProperties": {"^n": {"type": "integer"}}}, {"n1": 1, "s": "x"}, {"n1": "x"}),
        (
            {"properties": {"a": {}}, "patternProperties": {"^n": {}}, "additionalProperties": False},
            {"a": 1, "n": 1},
            {"b": 1},
        ),
        ({"uniqueItems": True}, [1, True, *({"n": n} for n in range(20_000))], [{"n": [1]}, {"n": [1.0]}]),
        ({"enum": ["a", 1]}, "a", True),
    ],
)
def test_the_timed_keywords_keep_their_meaning(schema, good, bad):
    assert AnswerSchema(schema).parse(json.dumps(good)) == good
    with pytest.raises(Miss):
        AnswerSchema(schema).parse(json.dumps(bad))


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"items": {"pattern": "(((a{999}){999}){999})?"}}, "repeats written out"),
        ({"allOf": [{"patternProperties": {"a": {}}}], "unevaluatedProperties": False}, "additionalProp"),
    ],
)
def test_a_schema_that_cannot_be_bounded_is_refused(schema, cause):
    with pytest.raises(ValueError, match=cause):
        AnswerSchema(schema)


def test_aliases_of_long_text_count_by_its_length():
    with pytest.raises(UsageError, match="aliases expand"):
        load_yaml(f"[&s {'x' * 200_000}, {'*s, ' * 2_000}]", "p.yaml")


def test_deep_json_is_refused_in_a_row_and_in_a_reply(run, write, fake_server):
    def nested(depth):
        return '{"a":' * depth + "1" + "}" * depth

    write("in.jsonl", f"{nested(128)}\n{nested(129)}\n")
    assert "row 2 is nested more than 128" in run("input: in.jsonl\nsteps: {s: {value: '1'}}").stderr
    with pytest.raises(Miss, match="nested more than 128"):
        AnswerSchema({}).parse(nested(129))


def test_a_chain_of_steps_does_not_grow_the_stack(run, fake_server):
    steps = {f"s{n}": {"value": f"s{n - 1} + 1" if n else "1"} for n in range(1_000)}
    assert run(f"steps: {json.dumps(steps)}", fake_server()).rows[0]["s999"] == 1_000


def test_files_that_unpack_too_far_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "UNPACKED_BYTES", limits.MB)
    text = " " * 3 * limits.MB
    pq.write_table(pa.table({"a": [text]}), tmp_path / "parquet", compression="zstd")
    openpyxl.Workbook().save(tmp_path / "xlsx")
    with zipfile.ZipFile(tmp_path / "xlsx", "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings.xml", text)
    for kind in ("parquet", "xlsx"):
        with pytest.raises(UsageError, match="unpacks to 3 MB"):
            forge_readers()[kind]().load(Source(tmp_path / kind, kind))
