"""A pipeline's own Python files: how often they are loaded, and what they can import."""

import sys

import pytest

import forge

STEP = "steps: {a: {uses: python, with: {function: 'lib/h.py:f'}}}"


def value(path):
    return forge.run(path).rows[0]["a"]


def test_a_file_is_loaded_once_until_it_or_its_helper_is_edited(write):
    path = write("pipeline.yaml", STEP)
    code = "import util\nseen = []\ndef f():\n    seen.append(1)\n    return ['a', util.WORD, len(seen)]"
    write("lib/h.py", code)
    write("lib/util.py", "WORD = 'x'")
    assert [value(path), value(path)] == [["a", "x", 1], ["a", "x", 2]]
    modules = len(sys.modules)
    write("lib/h.py", code.replace("'a'", "'b'"))
    assert value(path) == ["b", "x", 1]
    write("lib/util.py", "WORD = 'y'")
    assert (value(path), len(sys.modules)) == (["b", "y", 1], modules)


@pytest.mark.parametrize(
    "code",
    [
        "import util\ndef f(): return util.WORD",
        "def f():\n    from util import WORD\n    return WORD",
        "import kit.deep\ndef f(): return kit.deep.WORD",
        "from plain import deep\ndef f(): return deep.WORD",
    ],
)
def test_each_pipeline_gets_the_helper_beside_its_own_file(write, code):
    paths = []
    for word in ("one", "two"):
        write(f"{word}/lib/h.py", code)
        write(f"{word}/lib/util.py", f"WORD = '{word}'")
        write(f"{word}/lib/kit/__init__.py", "")
        write(f"{word}/lib/kit/deep.py", "from util import WORD")
        write(f"{word}/lib/plain/deep.py", "from util import WORD")
        paths.append(write(f"{word}/pipeline.yaml", STEP))
    assert [value(path) for path in paths * 2] == ["one", "two"] * 2
    assert "util" not in sys.modules


def test_a_file_or_folder_does_not_hide_the_library_that_it_is_named_after(write):
    write(
        "lib/jinja2.py",
        "import jinja2, json, yarl\n"
        "def f(): return [hasattr(jinja2, 'Template'), json.dumps(1), yarl.URL('/a').name]",
    )
    write("lib/json.py", "raise RuntimeError")
    write("lib/yarl/notes.txt", "")
    assert value(write("pipeline.yaml", STEP.replace("h.py", "jinja2.py"))) == [True, "1", "a"]


def test_a_file_that_failed_to_load_is_tried_again(run, write):
    write("lib/h.py", "import util\ndef f(): return util.WORD")
    assert "No module named 'util'" in run(STEP).stderr
    write("lib/util.py", "WORD = 'x'")
    assert run(STEP).rows[0]["a"] == "x"


def test_shards_made_with_different_helpers_are_not_merged(run, run_forge, write):
    write("lib/h.py", "def f():\n    import util\n    return util.WORD")
    for shard in (1, 2):
        write("lib/util.py", f"WORD = {shard}")
        made = run(
            f"input: [{{n: 1}}, {{n: 2}}]\n{STEP}", None, "--shard", f"{shard}/2", "-o", f"{shard}.jsonl"
        )
        assert made.exit_code == 0, made.stderr
    merged = run_forge("merge", "pipeline.yaml", "1.jsonl", "2.jsonl")
    assert (merged.exit_code, "1.jsonl" in merged.stderr, "2.jsonl" in merged.stderr) == (2, True, False)


@pytest.mark.parametrize("option", ["wrapper", "hookwrapper"])
def test_a_hook_wrapper_is_refused_with_the_way_to_wrap_a_stage(run, write, option):
    write(
        "mine.py", f"import forge\n@forge.hookimpl({option}=True)\ndef forge_filters():\n    return (yield)"
    )
    result = run("plugins: [mine.py]\nsteps: {a: {value: 1}}")
    assert "forge_filters is a wrapper" in result.stderr
    assert "StageContext.builtin" in result.stderr
