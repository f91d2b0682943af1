"""The manual agrees with the product."""

import re
import shutil
from pathlib import Path

import click
import pytest
from jsonschema import Draft202012Validator

import forge
import forge_schemas
from forge.commands import main

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
MANUAL = "\n".join(page.read_text("utf-8") for page in PAGES)
SCHEMA = forge_schemas.load("pipeline")


def samples():
    """Each block of YAML, less the CI page's jobs."""
    for page in PAGES:
        for number, text in enumerate(re.findall(r"```yaml\n(.*?)```", page.read_text("utf-8"), re.S), 1):
            if not re.search(r"^(jobs|  script):", text, re.M):
                yield pytest.param(text, id=f"{page.stem}-{number}")


def is_complete(sample):
    return {"endpoints", "steps"} <= set(re.findall(r"^\w+", sample.values[0], re.M))


def declared_keys(schema):
    if isinstance(schema, dict):
        yield from schema.get("properties", {}).items()
        for key, part in schema.items():
            for each in part.values() if key in ("properties", "$defs") else [part]:
                yield from declared_keys(each)


def commands(group=main, prefix="forge"):
    for name, command in group.commands.items():
        yield f"{prefix} {name}", command
        if isinstance(command, click.Group):
            yield from commands(command, f"{prefix} {name}")


def options_of(command):
    return {name for each in command.params if isinstance(each, click.Option) for name in each.opts}


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("text", list(filter(is_complete, samples())))
def test_a_complete_pipeline_is_valid(text, write, run_forge, tmp_path):
    write("tickets.csv", "text,expected_topic\nI was charged twice.,billing\n")
    write("tickets.jsonl", [{"text": "I was charged twice."}])
    shutil.copy(ROOT / "examples/forge-redact/forge_redact.py", tmp_path)
    write("pipeline.yaml", text.replace("plugins: [redact]", "plugins: [forge_redact.py]"))
    keys = dict.fromkeys(re.findall(r"api_key_env: (\w+)", text), "a-test-key")
    result = run_forge("validate", "pipeline.yaml", env=keys)
    assert result.exit_code == 0, result.stderr


@pytest.mark.parametrize("text", [each for each in samples() if not is_complete(each)])
def test_a_fragment_fits_the_schema(text):
    Draft202012Validator(SCHEMA).validate(forge.load_yaml(text, "fragment"))


def test_the_settings_quoted_in_prose_fit_the_schema():
    quoted = re.findall(r"`((?:exports|stages|metrics|files): \{.*?\})`", MANUAL)
    quoted += [f"endpoints: {{{line}}}" for line in re.findall(r"`(local: \{.*?\})`", MANUAL)]
    assert len(quoted) > 5
    for text in quoted:
        Draft202012Validator(SCHEMA).validate(forge.load_yaml(text, "fragment"))


def test_the_reference_names_every_key():
    reference = (ROOT / "docs/pipeline.md").read_text("utf-8")
    keys = {key for key, _ in declared_keys(SCHEMA)} - set(SCHEMA["properties"]["stages"]["properties"])
    assert len(keys) > 80
    assert {key for key in keys if f"`{key}`" not in reference} == set()


@pytest.mark.parametrize(("name", "command"), list(commands()), ids=dict(commands()))
def test_a_command_and_its_options_are_documented(name, command):
    about = "\n".join(text for page in PAGES if name in (text := page.read_text("utf-8")))
    assert about
    assert options_of(command) - set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", about)) == set()
    assert all(each.help for each in command.params if isinstance(each, click.Option))


def test_the_command_lines_shown_use_real_options():
    known = dict(commands())
    shown = re.findall(
        r"(?:^|`|\$ |  )(forge (?:(?:store|models) )?[a-z]+)( [^`\n#]*-[^`\n#]*)", MANUAL, re.M
    )
    shown = [(name, rest) for name, rest in shown if name in known]
    assert len(shown) > 15
    for name, rest in shown:
        assert set(re.findall(r"(?<=[ \[])--?[a-z][\w-]*", rest)) <= options_of(known[name]), name + rest


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text("utf-8")
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT).as_posix()})" not in readme] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / (path or page.name)
        assert target.exists()
        assert not anchor or anchor in anchors(target)
