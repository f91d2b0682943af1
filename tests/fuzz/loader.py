"""The pipeline loader, as `forge validate` uses it, in a temporary copy of the example pipelines.

Only UsageError may escape, and it must say something. A file that could name a path outside that copy is
passed over, no module or plugin that a file names is loaded, and opening a socket is a finding.
"""

import json
import os
import re
import shutil
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import atheris
from harness import fuzz, graft, places

with atheris.instrument_imports(include=["forge", "forge_plugins"]):
    from forge import UsageError, plugins
    from forge.core.yaml12 import load_yaml
    from forge.runs.job import JobOptions, open_job
    from forge.runs.sessions import calls_for

LEAVES_THE_FOLDER = re.compile(r"\.\./|^\.\.$|(^|[-}])[/~]|^-$")
EVERY_KEY = b"""
endpoints:
  a: &a {url: "http://127.0.0.1:9/v1", model: m, priority: 1, rpm: 9, tpm: 9, retries: 1, api: openai,
         timeout: {idle: 1}, headers: {x: "${X:-y}"}, max_concurrent: 2, stream: true}
  b: {<<: *a, models: [m, n], timeout: 5}
models: {m: {price: {input: 1, output: 2}, fallback: [n], on_overflow: [n], context_window: 9}, n: {price: 0}}
routes: {low: m}
stages: {semaphore: {with: {max_wait: 1}}}
metrics: {prefix: p}
presets: {mine: {top_k: 1}}
defaults: {max_tokens: 9}
budget: {usd: 1, tokens: 99, calls: 9}
vars: {v: [1, 2]}
matrix: {k: [1, b]}
max_failed_rows: 2%
max_outage: 1
input: [{text: a, list: [1]}]
steps:
  one:
    messages: [{role: user, content: "{% for x in v %}{{ x }}{% endfor %}"}, {role: assistant, content: b}]
    prompt: "{{ text | upper }}"
    preset: mine
    stop: [x]
    extra_body: {y: 1}
    ensure: one.a > 1
    schema: {type: object, $defs: {n: {type: integer}}, properties: {a: {$ref: "#/$defs/n"}, b: {pattern: x}}}
  two: {for_each: list, when: one.a == 1, prompt: "{{ item }}", complexity: low, samples: 2, min_ok: 1}
  three: {value: "two | length + 1"}
checks: {c: {that: three > 0, when: k == 1, min_rate: 0.5}}
exports: {e.jsonl: {where: three > 1, columns: {t: text}}}
"""
FOLDER = Path(tempfile.mkdtemp(prefix="forge-loader-"))
shutil.copytree(Path(__file__).parents[2] / "pipelines", FOLDER, dirs_exist_ok=True)
SEEDS = [
    EVERY_KEY,
    *(re.sub(rb"(plugins|tools):.*", b"", each.read_bytes()) for each in FOLDER.glob("*.yaml")),
]
DONORS = list(places([load_yaml(seed.decode(), "seed") for seed in SEEDS]))


def no_module(self, name):
    raise UsageError("no module is loaded while fuzzing")


def no_way_out(event, arguments):
    assert not event.startswith(("socket.", "subprocess.")), event


def is_confined(data):
    try:
        tree = load_yaml(data.decode("utf-8-sig").replace("\r\n", "\n"), "fuzz", duplicates=[])
    except UsageError, UnicodeError:
        return True
    texts = [each for part, key in places(tree) for each in (key, part[key]) if isinstance(each, str)]
    return not any(text == "plugins" or LEAVES_THE_FOLDER.search(text.strip()) for text in texts)


def check(data):
    if not is_confined(data):
        return
    (FOLDER / "fuzz.yaml").write_bytes(data)
    try:
        with open_job(JobOptions(FOLDER / "fuzz.yaml")) as job:
            calls_for(job.pipeline)
            assert job.size > 0
    except UsageError as error:
        assert str(error)


def mutate(data, chance):
    with suppress(UsageError, UnicodeError, IndexError):
        tree = load_yaml(data.decode(), "fuzz")
        for _ in range(chance.randint(1, 3)):
            graft(tree, DONORS, chance)
        return json.dumps(tree, ensure_ascii=False).encode()
    return None


assert all(map(is_confined, SEEDS))
os.environ.clear()
os.environ["HOME"] = str(FOLDER)
installed = plugins._installed()
plugins._installed = lambda: {plugins.BUILTIN: installed[plugins.BUILTIN]}
plugins.Plugins.module = no_module
sys.addaudithook(no_way_out)
fuzz(check, SEEDS, mutate)
