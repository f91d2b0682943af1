"""`include`."""

import json
import shutil
import urllib.request

import pytest

from forge.pipeline.config import read_config
from forge.runs.job import JobOptions, open_job

STEPS = "steps: {reply: {prompt: Hi, preset: house}}"


@pytest.fixture
def shared(write, fake_server):
    server = fake_server("Hello", models=["fake", "other"])
    write("shared/presets.yaml", "presets: {house: {temperature: 0.3, top_p: 0.5}}")
    write("shared/.env", f"SHARED_URL={server.url}\nSHARED_KEY=from-the-shared-folder\nSHARED_MODEL=other")
    write(
        "shared/common.yaml",
        """\
        include: presets.yaml
        endpoints:
          main: {url: "${SHARED_URL}", model: "${SHARED_MODEL}", api_key_env: SHARED_KEY}
        """,
    )
    return server


def test_included_entries_use_their_own_folder_after_the_pipelines(shared, run, write):
    write(".env", "SHARED_MODEL=fake")
    assert run(f"include: [shared/common.yaml]\n{STEPS}").exit_code == 0
    [call] = shared.calls
    assert (call.model, call.body["temperature"]) == ("fake", 0.3)
    assert call.headers["authorization"] == "Bearer from-the-shared-folder"


def test_the_including_file_wins_and_then_the_later_one(write):
    write("base.yaml", "routes: {a: base, b: base, c: base, d: base}\nmodels: {m: {revision: '${UNSET}'}}")
    write("one.yaml", "include: base.yaml\nroutes: {a: one, b: one, c: one}")
    write("two.yaml", "routes: {a: two, b: two}")
    own = "include: [one.yaml, two.yaml]\nroutes: {a: own}\nmodels: {m: {price: 0}}"
    config = read_config(write("pipeline.yaml", own), needs_endpoints=False)
    config.document.raise_problems()
    assert config.section("routes") == {"a": "own", "b": "two", "c": "one", "d": "base"}


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("presets:\n  house:\n    temprature: 1", "sub/a.yaml:3"),
        ("\nendpoints:\n  spare: {url: '${UNSET}'}", "sub/a.yaml:3"),
        ("\nendpoints:\n  spare: {runtime: {model: own.gguf}}", "sub/own.gguf"),
        ("\nsteps: {}", "sub/a.yaml:2"),
        ("\nroutes: []", "sub/a.yaml:2"),
        ("routes: {}\nroutes: {}", "sub/a.yaml:2"),
        ("routes: [", "sub/a.yaml:"),
        ("", "sub/a.yaml:1"),
        ("\ninclude: [gone.yaml]", "sub/a.yaml:2"),
        ("include: [3]", "list of paths"),
        ("include: ../pipeline.yaml", "in a circle"),
    ],
)
def test_a_problem_names_the_included_file(run, write, fake_server, text, said):
    write("sub/a.yaml", text)
    result = run("include: sub/a.yaml\nsteps: {reply: {prompt: Hi}}", fake_server("Hello"))
    assert result.exit_code == 2
    assert said in result.stderr


def test_a_run_does_not_overwrite_an_included_file(shared, run, write):
    file = write("routes.json", '{"routes": {}}')
    result = run(f"include: [shared/common.yaml, routes.json]\n{STEPS}", None, "--summary", "routes.json")
    assert (result.exit_code, file.read_text(), shared.calls) == (2, '{"routes": {}}', [])


def test_shards_run_with_different_included_presets_do_not_merge(shared, run, run_forge, write):
    text = f"include: shared/common.yaml\ninput: [{{n: 1}}, {{n: 2}}, {{n: 3}}]\noutput: out.jsonl\n{STEPS}"
    merge = ("merge", "pipeline.yaml", "out.shard-1-of-2.jsonl", "out.shard-2-of-2.jsonl")
    assert [run(text, None, "--shard", each).exit_code for each in ("1/2", "2/2")] == [0, 0]
    assert run_forge(*merge).exit_code == 0
    write("shared/presets.yaml", "presets: {house: {temperature: 0.9}}")
    assert run(text, None, "--shard", "2/2").exit_code == 0
    assert run_forge(*merge).exit_code == 2


def test_the_gateway_follows_included_files_even_after_a_bad_edit(shared, serve, write, wait_until):
    write("pipeline.yaml", "include: [shared/common.yaml]")
    gateway = serve("pipeline.yaml")
    write("shared/presets.yaml", "include: new.yaml")
    wait_until(lambda: "new.yaml" in gateway.log.read_text())
    write("shared/new.yaml", f"endpoints: {{new: {{url: '{shared.url}', models: [cheap]}}}}")
    wait_until(lambda: "Reloaded" in gateway.log.read_text())
    with urllib.request.urlopen(f"{gateway.url}/v1/models") as reply:
        assert "cheap" in [each["id"] for each in json.load(reply)["data"]]


def test_a_ray_worker_needs_no_included_file_and_gets_no_key(shared, write, tmp_path):
    from forge.runs.ray.setup import WorkerSetup

    with open_job(JobOptions(write("pipeline.yaml", f"include: shared/common.yaml\n{STEPS}"))) as job:
        setup = WorkerSetup.of(job)
    shutil.rmtree(tmp_path / "shared")
    assert "from-the-shared-folder" not in repr(setup)
    assert setup.data["presets"]["house"]["temperature"] == 0.3
    assert len(setup.unpack(tmp_path / "worker")[0]) == 1
