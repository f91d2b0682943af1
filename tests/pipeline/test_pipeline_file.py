"""The pipeline file is checked whole, before any call, with errors that say where and what to do."""

import json
from functools import reduce
from operator import getitem

import jsonschema
import pytest

import forge_schemas

ASK = "steps:\n  answer: {prompt: Hello}\n"


@pytest.mark.parametrize(
    ("text", "line", "says"),
    [
        ("steps:\n  a:\n    promt: Hi\n", 4, ["steps.a.promt: unknown key", "Did you mean 'prompt'?"]),
        (ASK + "temperature: 0\n", 4, ["belongs to a step"]),
        ("steps:\n  a:\n    prompt: Hi\n    prompt: Ho\n", 5, ["'prompt' is given twice"]),
        ("steps:\n  a: {prompt: Hi, max_tokens: many}\n", 3, ["must be a whole number, not text"]),
        ("steps:\n  a: {prompt: Hi, top_p: 2}\n", 3, ["at most 1"]),
        ("steps:\n  a:\n    prompt: {{ text }}\n", 4, ["quotes"]),
        ("steps:\n\ta: 1\n", 3, ["not YAML"]),
        ("steps:\n  a: {prompt: '{{ text'}\n", 3, ["bad template"]),
        ("steps:\n  a:\n    prompt: |\n      One\n      Two {{ nope }}\n", 6, ["unknown name 'nope'"]),
        ("input: [{text: x}]\nsteps:\n  a: {prompt: '{{ txt }}'}\n", 4, ["Did you mean 'text'?"]),
        ("steps:\n  a: {prompt: '{{ 1 | uper }}'}\n", 3, ["unknown filter 'uper'", "'upper'"]),
        ("steps:\n  a: {prompt: '{{ b }}'}\n  b: {prompt: Hi}\n", 3, ["'b' does not come before"]),
        ("steps:\n  a: {prompt: '{{ a }}'}\n", 3, ["'a' is this step"]),
        ("steps:\n  a: {prompt: Hi, preset: precize}\n", 3, ["Did you mean 'precise'?"]),
        ("steps:\n  a: {prompt: Hi, prompt_file: a.md}\n", 3, ["'prompt' is given too"]),
        ("steps:\n  a: {prompt_file: gone.md}\n", 3, ["cannot read", "gone.md"]),
        ("steps:\n  a: {system: Hi}\n", 3, ["this step does nothing"]),
        ("steps:\n  a: {value: '1', prompt: Hi}\n", 3, ["a value step does not take"]),
        ("steps:\n  a: {prompt: Hi, schema: {type: objekt}}\n", 3, ["bad JSON Schema"]),
        ("steps:\n  a: {prompt: Hi, schema: {type: object, requierd: [x]}}\n", 3, ["'required'"]),
        ("steps:\n  a: {prompt: Hi, schema: {label: string}}\n", 3, ["under 'properties'"]),
        ("steps:\n  a: {prompt: Hi, schema: {$ref: 'http://schemas.invalid/a'}}\n", 3, ["points at nothing"]),
        ("steps:\n  a: {prompt: Hi, when: 1 = 1}\n", 3, ["bad expression"]),
        ("steps:\n  a: {prompt: Hi, min_ok: 1}\n", 3, ["needs for_each or samples"]),
        ("steps:\n  my-step: {prompt: Hi}\n", 3, ["name is not allowed"]),
        ("input: [{answer: x}]\n" + ASK, 4, ["'answer' is a column", "Rename the step"]),
        ("vars: {x: 1}\ninput: [{x: 2}]\nsteps:\n  a: {prompt: '{{ x }}'}\n", 5, ["both a column and"]),
        ("input: [{A b: 1, a-b: 2}]\nsteps:\n  a: {prompt: '{{ a_b }}'}\n", 4, ["could be the column"]),
        ("input: [{m: x}]\nsteps:\n  a: {prompt: Hi, model: '{{ m }}'}\n", 4, ["through 'complexity'"]),
        ("files: {labels: gone.json}\n" + ASK, 2, ["there is no file"]),
        ("steps:\n  a: !!python/object:os.system {}\n", 3, ["is not supported"]),
        (ASK + "checks: {quoted: '\"answer == 1\"'}\n", 4, ["checks nothing"]),
        ('steps:\n  a: {prompt_file: "in\\01.md"}\n', 3, ["NUL", "single quotes"]),
        ('output: "out\\01.csv"\n' + ASK, 2, ["NUL"]),
        (f"input: {'x' * 300}.csv\n" + ASK, 2, ["there is no file"]),
        (f"steps:\n  a: {{prompt: Hi, schema: {'x' * 300}}}\n", 3, ["there is no file"]),
        (f"plugins: [{'x' * 300}.py]\n" + ASK, 2, ["does not exist"]),
        ("steps:\n  a: {prompt: Hi, schema: {$schema: 7}}\n", 3, ["$schema is the address"]),
        ("steps:\n  a: {prompt: Hi, schema: {type: object, $ref: '#/type'}}\n", 3, ["no schema"]),
        ("steps:\n  a: {prompt: Hi, schema: {minimum: 1, $ref: '#/minimum/a'}}\n", 3, ["no schema"]),
        ("steps:\n  a: {prompt: Hi, schema: {pattern: 'a{99999999999999999999}'}}\n", 3, ["too large"]),
        ("budget: {calls: 1e99}\n" + ASK, 2, ["must be at most"]),
        (f"models: {{fake: {{price: {10**400}}}}}\n" + ASK, 2, ["must be at most"]),
        (f"steps:\n  a: {{prompt: Hi, when: 1 < {'9' * 5000}}}\n", 3, ["bad expression"]),
        ("steps:\n  a:\n    prompt: Hi\n    stop: x{{ '\\ud800' }}\n", 5, ["half a character"]),
    ],
    ids=lambda value: value[:70] if isinstance(value, str) else None,
)
def test_a_fault_is_named_with_its_line(run, fake_server, text, line, says):
    server = fake_server()
    result = run(text, server)
    assert result.exit_code == 2
    assert f"pipeline.yaml:{line}:" in result.stderr
    for words in says:
        assert words in result.stderr
    assert server.requests == []


def test_a_whole_number_may_be_written_with_an_exponent_or_a_point(run, fake_server):
    text = "budget: {tokens: 1e6}\nmodels: {fake: {context_window: 8e3}}\ndefaults: {max_tokens: 1e2}\n"
    server = fake_server()
    assert run(text + ASK, server, tpm=2e6, max_concurrent=2.0).exit_code == 0
    assert repr(server.calls[0].body["max_tokens"]) == "100"


def test_a_schema_that_leads_back_to_itself_is_named(run, fake_server):
    (row,) = run("steps: {a: {prompt: Hi, schema: {$ref: '#'}}}", fake_server("1")).rows
    assert "leads back to itself" in row["_forge"]["error"]["message"]


def test_a_field_that_the_schema_lacks_is_caught_before_any_call(run, fake_server):
    server = fake_server()
    result = run(
        """
        steps:
          triage: {prompt: Hi, schema: {type: object, properties: {urgent: {type: boolean}}}}
          reply: {prompt: Hi, when: triage.urgnet}
        """,
        server,
    )
    assert (result.exit_code, server.calls) == (2, [])
    assert "Did you mean 'urgent'?" in result.stderr


def test_all_faults_are_reported_at_once(run, fake_server):
    result = run(
        """
        input: [{text: x}]
        outptu: a.jsonl
        steps:
          a: {promt: Hi}
          b: {prompt: "{{ txt }} {{ a }}"}
          c: {prompt: Hi, prompt: Ho, preset: none}
        """,
        fake_server(),
    )
    lines = [line.split(":")[2] for line in result.stderr.splitlines() if line.startswith("error")]
    assert lines == ["3", "5", "6", "7", "7"]


def test_a_fault_in_a_prompt_file_names_that_file(run, fake_server, write):
    write("ask.md", "One\nTwo\n{{ nope }}\n")
    assert "ask.md:3: unknown name 'nope'" in run("steps: {a: {prompt_file: ask.md}}", fake_server()).stderr


@pytest.mark.parametrize(
    ("endpoint", "says"),
    [
        ("{url: 'localhost:11434', model: m}", "not an http or https address"),
        ("{model: m}", "either 'url' or 'runtime'"),
        ("{url: 'http://localhost:1'}", "no endpoint has a 'model'"),
        ("{url: 'http://localhost:1', model: m, api_key: sk-secret}", "api_key_env"),
        ("{url: 'http://localhost:1', model: m, api_key_env: sk-secret}", "not the key itself"),
        ("{url: 'http://localhost:1', model: m, api_key_env: UNSET_KEY}", "UNSET_KEY"),
        ("{url: '${UNSET_URL}', model: m}", "UNSET_URL is not set"),
        ("{url: 'http://localhost:1', model: m, api: antropic}", "Did you mean 'anthropic'?"),
        ("{runtime: {model: gone.gguf}}", "gone.gguf"),
    ],
)
def test_a_bad_endpoint(run, endpoint, says):
    result = run(f"endpoints:\n  main: {endpoint}\n{ASK}")
    assert result.exit_code == 2
    assert says in result.stderr
    assert "sk-secret" not in result.stderr


def test_scalars_follow_yaml_1_2_and_anchors_merge(run):
    result = run("""
        x-shared: &shared {country: no, switch: on}
        vars: {<<: *shared, switch: off, rate: 1e-3, day: 2024-01-02, time: 12:30, zip: 007}
        steps:
          all: {value: "[country, switch, rate, day, time, zip]"}
        """)
    assert result.rows[0]["all"] == ["no", "off", 0.001, "2024-01-02", "12:30", "007"]


@pytest.mark.parametrize("save", [lambda text: "\ufeff" + text, lambda text: text.replace("\n", "\r\n")])
def test_files_saved_on_windows_give_the_same_request(fake_server, write, run_forge, save):
    server = fake_server(api_key="key-1234")
    endpoints = "endpoints:\n  a: {url: '${URL}', model: fake, api_key_env: MY_KEY}\n"
    write("pipeline.yaml", save(endpoints + "steps:\n  a:\n    prompt_file: a.md\n").encode())
    write("a.md", save("One\nTwo\n").encode())
    write(".env", save(f"MY_KEY = key-1234 \n\nURL={server.url}\n").encode())
    assert run_forge("run", "pipeline.yaml").rows[0]["a"] == "One\nTwo"


def test_variables_expand_in_endpoints_only(fake_server, pipeline, run_forge):
    server = fake_server()
    pipeline("""
        endpoints:
          a: {url: "${URL}", model: "${MODEL:-fake}", max_concurrent: "${SLOTS:-2}", stream: "${STREAM}"}
        steps:
          a: {prompt: "${URL}"}
        """)
    result = run_forge("run", "pipeline.yaml", env={"URL": server.url, "STREAM": "false"})
    assert result.rows[0]["a"] == "${URL}"
    assert not server.calls[0].streamed


def test_a_malformed_dotenv_names_its_line(run, write):
    write(".env", "A=1\n\nmy key\n")
    assert ".env:3: this line is not NAME=value" in run("steps: {a: {value: '1'}}").stderr


def test_paths_in_the_file_are_relative_to_it(write, run_forge, tmp_path):
    write("job/p.yaml", "input: in.csv\noutput: out.jsonl\nfiles: {k: k.json}\nsteps: {a: {value: x ~ k.v}}")
    write("job/in.csv", "x\n1\n")
    write("job/k.json", '{"v": "!"}')
    assert run_forge("run", "job/p.yaml").exit_code == 0
    assert json.loads((tmp_path / "job/out.jsonl").read_text())["a"] == "1!"


def test_var_takes_the_kind_of_the_value_that_it_replaces(run):
    text = "vars: {n: 1, name: x}\nsteps: {a: {value: '[n + 1, name, extra]'}}"
    assert run(text, None, "--var", "n=4", "--var", "name=007", "--var", "extra=a=b").rows[0]["a"] == [
        5,
        "007",
        "a=b",
    ]
    assert run(text, None, "--var", "n=four", "--var", "extra=").exit_code == 2
    misspelt = run(text, None, "--var", "nmae=y", "--var", "extra=")
    assert misspelt.exit_code == 2
    assert "Did you mean 'name'?" in misspelt.stderr


def test_aliases_and_nesting_are_bounded(run):
    bomb = "x-0: &a0 [x, x]\n" + "".join(f"x-{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 40))
    assert "aliases expand to more than" in run(bomb + ASK).stderr
    assert "nested more than" in run("x-deep: " + "[" * 100 + "]" * 100).stderr
    assert run("x-deep: " + "[" * 100_000).exit_code == 2


def test_validate_calls_nothing_and_writes_nothing(pipeline, run_forge, fake_server, tmp_path):
    server = fake_server()
    pipeline("input: [{a: 1}, {a: 2}]\noutput: out.jsonl\n" + ASK, server)
    result = run_forge("validate", "pipeline.yaml")
    assert (result.exit_code, result.stdout) == (0, "pipeline.yaml is valid: 1 step, 2 rows\n")
    assert server.requests == []
    assert [path.name for path in tmp_path.iterdir()] == ["pipeline.yaml"]


def test_init_writes_a_starter_that_runs_and_overwrites_nothing(run_forge, fake_server):
    server = fake_server(lambda call: {"label": "positive"} if "positive or" in call.prompt else "Thanks")
    assert run_forge("init", "new", "--url", server.url, "--model", "fake").exit_code == 0
    assert run_forge("run", "new/pipeline.yaml").exit_code == 0
    assert run_forge("init", "new").exit_code == 2


@pytest.mark.parametrize("name", ["pipeline", "registry", "row"])
def test_each_published_schema_is_valid_and_describes_every_key(name):
    schema = forge_schemas.load(name)
    jsonschema.Draft202012Validator.check_schema(schema)

    def undescribed(node):
        if isinstance(node, dict):
            for key, value in node.get("properties", {}).items():
                target = reduce(getitem, value["$ref"].split("/")[1:], schema) if "$ref" in value else value
                if not target.get("description"):
                    yield key
            for value in node.values():
                yield from undescribed(value)

    assert list(undescribed(schema)) == []
