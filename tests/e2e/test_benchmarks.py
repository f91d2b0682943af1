"""The benchmark command works, and refuses to time a client whose work is wrong."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the benchmarks need uvloop and wait4")

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


def benchmark(*args):
    command = [sys.executable, BENCHMARKS / "run.py", "--quick", "--rows", "20", *args]
    return subprocess.run(command, capture_output=True, text=True, timeout=600)


def test_every_kind_of_work_gets_a_ratio():
    done = benchmark()
    assert done.returncode == 0, done.stderr
    table = [[cell.strip() for cell in line.split("|")] for line in done.stdout.splitlines()]
    assert [line[1] for line in table if line[3].endswith("x)")] == [
        "20 rows, blocking",
        "20 rows, streamed",
        "One row",
        "forge --help",
        "20 rows, all stored",
    ]


@pytest.mark.parametrize(
    ("mischief", "complaint"),
    [
        ("floor(); floor()", "made 2 calls where 1 were due"),
        ("floor(); out.write_text('')", "did not write each of 1 rows once"),
        ("floor(); out.write_text(out.read_text().replace('text ', 'other ', 1))", "wrote a wrong row"),
        ("floor(); sys.exit(1)", "This failed"),
    ],
)
def test_wrong_work_is_not_timed(write, mischief, complaint):
    script = f"""
        import pathlib, subprocess, sys
        out = pathlib.Path(sys.argv[3])
        def floor(): subprocess.run([sys.executable, {str(BENCHMARKS / "clients/floor.py")!r}, *sys.argv[1:]])
        {mischief}
    """
    done = benchmark("--floor", write("floor.py", script))
    assert (done.returncode, done.stdout) == (1, "")
    assert complaint in done.stderr


def test_a_feature_is_timed_through_the_command_the_api_and_the_gateway():
    command = [sys.executable, BENCHMARKS / "features.py", "Judge", "--scale", "0.01"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert [line.count("x)") for line in done.stdout.splitlines() if "Judge" in line] == [4, 2]


def test_a_run_with_no_schema_does_not_wait_for_jsonschema(write):
    pipeline = write("pipeline.yaml", "{input: [{n: 1}], steps: {next: {value: n + 1}}}")
    script = "import forge, sys; print(forge.run(sys.argv[1]).exit_code, 'jsonschema' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script, pipeline], text=True) == "0 False\n"
