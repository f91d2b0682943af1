import datetime as dt
import json
import sys
import zipfile
from decimal import Decimal

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from forge import Source, UsageError, limits
from forge_plugins import forge_readers, forge_writers

CLEAN = [{"id": "007", "Text": "Hi, you"}, {"id": "NA", "Text": "café"}]


@pytest.fixture
def read(tmp_path):
    def read(kind, content=None, method="rows", **options):
        path = tmp_path / "in"
        if content is not None:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        result = getattr(forge_readers()[kind](), method)(Source(path, f"in.{kind}", **options))
        return list(result) if method == "rows" else result

    return read


@pytest.mark.parametrize(
    ("kind", "content"),
    [
        ("csv", '\ufeffid,Text\r\n007,"Hi, you"\r\nNA,café'),
        ("csv", 'id,Text\r007,"Hi, you"\rNA,café\r'),
        ("csv", "id;Text\n007;Hi, you\nNA;café\n"),
        ("csv", "id\tText\n007\tHi, you\nNA\tcafé\n"),
        ("csv", "sep=~\nid~Text\n007~Hi, you\nNA~café\n"),
        ("csv", '\n,\nid,Text\n\n007,"Hi, you"\n , \nNA,café\n,\n'),
        ("csv", 'Ticket export\nid,Text\n007,"Hi, you"\nNA,café\n'),
        ("csv", 'Tickets,\n,\nid,Text\n007,"Hi, you"\nNA,café\n'),
        ("csv", "Tickets, March\nid;Text\n007;Hi, you\nNA;café\n"),
        ("csv", ' id ,Text ,,\n007,"Hi, you",,\nNA,café,,\n'),
        ("csv", 'id,Text\n007,"Hi, you",\nNA,café,\n'),
        ("csv", 'id, Text\n007, "Hi, you"\nNA, café\n'),
        ("csv", 'id, Text\n007,"Hi, you"\nNA, café\n'),
        ("tsv", "id\tText\n007\tHi, you\nNA\tcafé\n"),
        ("jsonl", "\ufeff" + "\r\n\r\n".join(map(json.dumps, CLEAN))),
        ("json", json.dumps(CLEAN, indent=2)),
        ("json", json.dumps({"meta": {"tags": []}, "rows": CLEAN, "count": 2})),
        ("yaml", "- {id: 007, Text: 'Hi, you'}\n- {id: NA, Text: café}\n"),
        ("yaml", "rows:\n- {id: 007, Text: 'Hi, you'}\n- {id: NA, Text: café}\n"),
        ("yaml", "id: 007\nText: Hi, you\n---\nid: NA\nText: café\n---\n"),
    ],
)
def test_saved_forms_give_the_clean_rows(read, kind, content):
    assert read(kind, content) == CLEAN


@pytest.mark.parametrize(
    "texts", [["Hi, you", "Bye, now"], ["a; b", "c; d"], ["plain", "1,5", "x;y"], ["Yes, one."], ['5" nail']]
)
def test_one_column_keeps_its_punctuation(read, texts):
    assert read("csv", "\n".join(["text", *texts])) == [{"text": text} for text in texts]


@pytest.mark.parametrize(
    ("kind", "content"),
    [("txt", "a\r\n \r\nb"), ("json", '["a", "b"]'), ("jsonl", '"a"\n"b"'), ("yaml", "- a\n- b")],
)
def test_bare_text_is_the_text_column(read, kind, content):
    assert read(kind, content) == [{"text": "a"}, {"text": "b"}]


@pytest.mark.parametrize(
    ("kind", "content", "line", "cause"),
    [
        ("csv", "a,b, a\n1,2,3\n", 1, "both named 'a'"),
        ("csv", 'a,b\n"1\n1",2\n3,4,5\n6,7\n', 4, "3 cells"),
        ("csv", "a,b\n1,2\n3\n", 3, "header on line 1 has 2"),
        ("csv", "a,b,c\n1,x,\n2,Hi, you,\n3,y,\n", 3, "4 cells"),
        ("csv", "a,b,\n1,2,\n3,4,5\n", 3, "no name"),
        ("csv", 'a,b\n1,"open\n2,x\n', 2, "never closed"),
        ("csv", 'a,b\n1,"open\n2,"x"\n', 2, "not closed"),
        ("csv", "a,b\n1,2\na,b\n", 3, "repeats the header"),
        ("csv", "a,b;c\n1,2;3\n", 1, "`delimiter`"),
        ("csv", "text\nred,green\nblue,pink\n", 1, "one column"),
        ("csv", "text,\nhello,note\nbye,\n", 2, "no name"),
        ("csv", "# Exported: today\ntext\nhello\n", 1, "a note"),
        ("csv", "My prompts\n\ntext\nHello there\n", 1, "could be the header"),
        pytest.param("csv", b"a,b\n" + b"1,2\n" * 9000 + b"3,caf\xe9\n", 9002, "`encoding`", id="cp1252"),
        ("csv", "a,b\n1,2".encode("utf-16-le"), 1, "`encoding`"),
        ("yaml", b"- a\n- caf\xe9\n", 2, "`encoding`"),
        ("jsonl", '{"a": 1}\n\n{"a": \n', 3, "not JSON"),
        ("jsonl", '{"a": 1}{"a": 2}', 1, "follows"),
        ("jsonl", '{"a": 1, "a": 2}', 1, "twice"),
        ("jsonl", '{"a":1}\n{"b":{"a":1,"a":1}}', 2, "twice"),
        ("jsonl", r'{"a": "\ud83d"}', 1, "half"),
        ("jsonl", '{"a":1}\n{"a":"\\ud83d"}', 2, "half"),
        pytest.param("jsonl", "[" * 100_000, 1, "nested", id="deep"),
        ("json", '[\n{"a": 1},\n5]', 3, "object or text"),
        ("json", '[{"a": 1},\n{"a": 2}', 2, "end of the file"),
        ("json", '{"a": 1}\n{"a": 2}', 2, "format: jsonl"),
        ("json", '{"train": [], "test": []}', 1, "train, test"),
        ("json", '{"a": 1}', 1, "not a list"),
        ("yaml", "- Say hi\n- Translate: hello\n", 2, "mix"),
    ],
)
def test_bad_files_are_refused_with_the_line(read, kind, content, line, cause):
    with pytest.raises(UsageError, match=cause) as caught:
        read(kind, content)
    assert str(caught.value).startswith(f"in.{kind}:{line}: ")


def test_named_encoding_and_delimiter(read):
    assert read("csv", "a\n€".encode("cp1252"), encoding="cp1252") == [{"a": "€"}]
    assert read("csv", "\ufeffa,b;c\n1,2;3", encoding="utf-8", delimiter=";") == [{"a,b": "1,2", "c": "3"}]
    with pytest.raises(UsageError, match="not an encoding"):
        read("csv", "a", encoding="klingon")


def test_spaces_are_dropped_only_if_the_whole_file_has_them(read):
    assert read("csv", 'a, b, c\n1, "x,y", z') == [{"a": "1", "b": "x,y", "c": "z"}]
    assert read("csv", "a, b\n1, x\n2,y") == [{"a": "1", "b": " x"}, {"a": "2", "b": "y"}]


def test_an_unnamed_index_column_is_kept(read):
    assert read("csv", ",text\n0,a\n1,b\n") == [
        {"column_1": "0", "text": "a"},
        {"column_1": "1", "text": "b"},
    ]


def test_a_yaml_list_of_one_row_is_not_a_wrapper(read):
    assert read("yaml", "- tags: [a, b]") == [{"tags": ["a", "b"]}]


def test_json_numbers(read):
    row = {"a": None, "b": 10**30 + 1, "c": "-Infinity", "d": "1e999"}
    assert read("jsonl", f'{{"a": NaN, "b": {10**30 + 1}, "c": -Infinity, "d": 1e999}}') == [row]
    compact = f'{{"b":{10**30 + 1}}}\n{{"a":NaN,"b":{10**30 + 1},"c":-Infinity,"d":1e999}}\n{{"a":1}}'
    assert read("jsonl", compact) == [{"b": 10**30 + 1}, row, {"a": 1}]


def test_json_is_the_same_wherever_the_buffer_ends(read, monkeypatch):
    rows = [{"n": -1.5e-7, "t": '😀"\\' * 9, "ok": False, "none": None}] * 3
    for chunk in range(1, 90):
        monkeypatch.setattr("forge_plugins.formats.json.CHUNK_CHARS", chunk)
        assert read("json", json.dumps({"n": 1.25e30, "rows": rows})) == rows


@pytest.mark.parametrize(
    ("kind", "form"),
    [("csv", 'text\n"%s"'), ("jsonl", '"%s"'), ("json", '["%s"]'), ("txt", "%s"), ("md", "%s")],
)
def test_large_cells_work_up_to_the_limit(read, monkeypatch, kind, form):
    monkeypatch.setattr(limits, "ROW_BYTES", 500_000)
    assert read(kind, form % ("x" * 400_000)) == [{"text": "x" * 400_000}]
    with pytest.raises(UsageError, match="larger than the limit"):
        read(kind, form % ("x" * 600_000))


@pytest.mark.parametrize(
    ("kind", "content", "loaded"),
    [
        ("json", '{"a": [1], "b": [2]}', {"a": [1], "b": [2]}),
        ("yaml", "a: no", {"a": "no"}),
        ("csv", "a\n1", [{"a": "1"}]),
        ("txt", "a\n\nb\n", ["a", "b"]),
        ("md", "# A\r\n\r\nb\r\n", "# A\n\nb\n"),
    ],
)
def test_load(read, kind, content, loaded):
    assert read(kind, content, "load") == loaded


def workbook(**sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    return book


def test_xlsx_gives_what_the_sheet_shows(read, tmp_path):
    values = [7, dt.date(2024, 2, 1), dt.datetime(2024, 2, 1, 9, 30), 0, None]
    book = workbook(data=[["Export"], [], ["id ", "day", "at", "n", "note"], values])
    book["data"]["A4"].number_format = "000"
    book.save(tmp_path / "in")
    assert read("xlsx") == [
        {"id": "007", "day": "2024-02-01", "at": "2024-02-01T09:30:00", "n": 0, "note": ""}
    ]


def test_xlsx_cells_merged_down_belong_to_each_row(read, tmp_path):
    book = workbook(data=[["text", "topic"], ["a", "card"], ["b"], ["c"]])
    book["data"].merge_cells("B2:B3")
    book.save(tmp_path / "in")
    assert [row["topic"] for row in read("xlsx")] == ["card", "card", ""]


def test_xlsx_shared_strings_are_unescaped_once(read, tmp_path):
    workbook(data=[["a"], [0]]).save(tmp_path / "draft")
    namespace = "http://schemas.openxmlformats.org/spreadsheetml/2006/main"
    kind = "application/vnd.openxmlformats-officedocument.spreadsheetml.sharedStrings+xml"
    listing = f'<Override PartName="/xl/sharedStrings.xml" ContentType="{kind}"/></Types>'
    strings = f'<sst xmlns="{namespace}"><si><t>_x005F_x0041__x000D_</t></si></sst>'
    with zipfile.ZipFile(tmp_path / "draft") as draft, zipfile.ZipFile(tmp_path / "in", "w") as saved:
        for name in set(draft.namelist()) - {"xl/sharedStrings.xml"}:
            saved.writestr(
                name, draft.read(name).decode().replace('t="n"', 't="s"').replace("</Types>", listing)
            )
        saved.writestr("xl/sharedStrings.xml", strings)
    assert read("xlsx") == [{"a": "_x0041_\r"}]


def test_xlsx_with_several_sheets_needs_one_named(read, tmp_path):
    workbook(one=[["a"], [1]], two=[["a"], [2]]).save(tmp_path / "in")
    assert read("xlsx", sheet="two") == [{"a": 2}]
    with pytest.raises(UsageError, match="one, two"):
        read("xlsx")
    with pytest.raises(UsageError, match="Did you mean 'two'"):
        read("xlsx", sheet="Two")


@pytest.mark.parametrize("stored", ["", "0", "2"])
def test_xlsx_formulas_need_a_calculated_result(read, tmp_path, stored):
    workbook(data=[["a"], ["=1+1"]]).save(tmp_path / "draft")
    with zipfile.ZipFile(tmp_path / "draft") as draft, zipfile.ZipFile(tmp_path / "in", "w") as saved:
        for name in draft.namelist():
            part = draft.read(name).decode().replace("<v />", "<v></v>")
            saved.writestr(name, part.replace("<v></v>", f"<v>{stored}</v>"))
    if stored == "2":
        assert read("xlsx") == [{"a": 2}]
    else:
        with pytest.raises(UsageError, match=r"in\.xlsx:2: the formula in A2"):
            read("xlsx")


def test_parquet_gives_json_values(read, tmp_path):
    columns = {
        "nan": [[float("nan"), 1.5]],
        "price": [Decimal("12345678901234567890.10")],
        "nested": [{"day": dt.date(2024, 2, 1)}],
        "at": pa.array([1], pa.timestamp("ns")),
        "map": pa.array([[("k", 2**62)]], pa.map_(pa.string(), pa.int64())),
        "label": pa.array(["a"]).dictionary_encode(),
    }
    pq.write_table(pa.table(columns), tmp_path / "in")
    assert read("parquet") == [
        {
            "nan": [None, 1.5],
            "price": "12345678901234567890.10",
            "nested": {"day": "2024-02-01"},
            "at": "1970-01-01T00:00:00.000000001",
            "map": {"k": 2**62},
            "label": "a",
        }
    ]


@pytest.mark.parametrize("kind", ["xlsx", "parquet"])
def test_a_file_of_another_format_is_refused(read, kind):
    with pytest.raises(UsageError, match=f"(?i)in.{kind}: .*{kind}"):
        read(kind, "a,b\n1,2\n")


@pytest.mark.parametrize("offers", [forge_readers, forge_writers])
@pytest.mark.parametrize(("kind", "library"), [("xlsx", "openpyxl"), ("parquet", "pyarrow")])
def test_a_missing_extra_is_known_at_once(monkeypatch, offers, kind, library):
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(UsageError, match=f"'{kind}' extra"):
        offers()[kind]()
