"""gzip and Zstandard, wherever a run reads or writes a file."""

import gzip
import json
from compression import zstd

import pytest

from forge import limits

COPY = "\nsteps: {copy: {value: text}}\n"
A, B = b'{"text": "a"}\n', b'{"text": "b"}\n'


@pytest.fixture(params=["gz", "zst"])
def suffix(request):
    return request.param


@pytest.fixture
def library(suffix):
    return gzip if suffix == "gz" else zstd


def copies(result):
    assert result.exit_code == 0, result.stderr
    return [row["copy"] for row in result.rows]


@pytest.mark.parametrize(
    ("format", "content"),
    [("csv", b"text\na\nb\n"), ("jsonl", A + B), ("json", b'{"rows": ["a", "b"]}'), ("txt", b"a\nb")],
)
def test_every_part_of_a_file_is_read(run, write, suffix, library, format, content):
    write(f"in.{format}.{suffix}", library.compress(content[:2]) + library.compress(content[2:]))
    assert copies(run(f"input: in.{format}.{suffix}" + COPY)) == ["a", "b"]


def test_globs_files_and_pipes(run, run_forge, write, suffix, library):
    write(f"d/1.jsonl.{suffix}", library.compress(A))
    write("d/2.jsonl", B)
    assert copies(run("input: {path: d/*, format: jsonl}" + COPY)) == ["a", "b"]
    assert copies(run("input: d/*" + COPY)) == [A.decode(), B.decode()]
    assert copies(run(f"files: {{text: d/1.jsonl.{suffix}}}" + COPY)) == [[{"text": "a"}]]
    assert copies(run(f"input: d/1.jsonl.{suffix}" + COPY)) == ["a"]
    for piped in (B, library.compress(B)):
        assert copies(run_forge("run", "pipeline.yaml", "-i", "-", input=piped)) == ["b"]


def test_a_file_cut_anywhere_is_an_error(run, write, suffix, library):
    first, second = library.compress(A), library.compress(B)
    for size in {*range(len(first + second))} - {len(first)}:
        write(f"in.jsonl.{suffix}", (first + second)[:size])
        result = run(f"input: in.jsonl.{suffix}" + COPY, None, "--limit", 1)
        assert result.exit_code == 2, size
        assert "cut off" in result.stderr or "damaged" in result.stderr, size


def test_a_fault_names_the_compressed_file_and_the_line(run, write, suffix, library):
    write(f"in.jsonl.{suffix}", library.compress(A + b"\xff\n"))
    assert f"in.jsonl.{suffix}:2: this line is not UTF-8" in run(f"input: in.jsonl.{suffix}" + COPY).stderr
    write(f"in.jsonl.{suffix}", A)
    assert f"take .{suffix} off its name" in run(f"input: in.jsonl.{suffix}" + COPY).stderr


def test_a_file_that_unpacks_too_far_is_refused(run, write, suffix, library, monkeypatch):
    write(f"in.txt.{suffix}", library.compress(b"a\n" * limits.MB) * 5000)
    assert "unpacks to more than 32 MB" in run(f"files: {{text: in.txt.{suffix}}}" + COPY).stderr
    monkeypatch.setattr(limits, "UNPACKED_BYTES", 16 * limits.MB)
    result = run(f"input: in.txt.{suffix}" + COPY)
    assert (result.exit_code, "100 times its size" in result.stderr) == (2, True)


def test_output_is_compressed_and_serves_as_a_baseline(run, write, tmp_path, suffix, library):
    write("in.jsonl", A + B)
    text = f"input: in.jsonl{COPY}checks: {{same: copy == text}}\n"
    for name in ("one", "two"):
        assert run(text, None, "-o", f"{name}.jsonl.{suffix}").exit_code == 0
    packed = (tmp_path / f"one.jsonl.{suffix}").read_bytes()
    assert packed == (tmp_path / f"two.jsonl.{suffix}").read_bytes()
    assert [json.loads(line)["copy"] for line in library.decompress(packed).splitlines()] == ["a", "b"]
    assert run(text, None, "--baseline", f"one.jsonl.{suffix}").exit_code == 0
    assert "compressed already" in run(text, None, "-o", f"out.xlsx.{suffix}").stderr
    run("input: in.jsonl\nsteps: {copy: {value: 1 / 0}}", None, "-o", f"bad.csv.{suffix}")
    assert b"failed" in library.decompress((tmp_path / f"bad.partial.csv.{suffix}").read_bytes())


def test_joined_files_that_each_have_a_bom(run, write):
    write("in.jsonl.gz", gzip.compress(b"\xef\xbb\xbf" + A) * 2)
    assert copies(run("input: in.jsonl.gz" + COPY)) == ["a", "a"]
    write("in.csv.gz", gzip.compress("id,text\n1,a\n".encode("utf-8-sig")) * 2)
    assert "repeats the header" in run("input: in.csv.gz" + COPY).stderr


def test_a_long_window_is_named(run, write):
    packer = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 28})
    write("in.jsonl.zst", packer.compress(A) + packer.flush())
    assert "--long=31" in run("input: in.jsonl.zst" + COPY).stderr
