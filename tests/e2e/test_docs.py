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
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
MANUAL = "\n".join(page.read_text("utf-8") for page in PAGES)
SCHEMA = forge_schemas.load("pipeline")


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.S | re.M)


def samples():
    """Each block of YAML, less the CI jobs."""
    for page in PAGES:
        for number, text in enumerate(re.findall(r"```yaml\n(.*?)```", page.read_text("utf-8"), re.S), 1):
            if not re.search(r"^(jobs|  script):", text, re.M):
                yield pytest.param(text, id=f"{name_of(page)}-{number}")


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


def links(page):
    return re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("text", list(filter(is_complete, samples())))
def test_a_complete_pipeline_is_valid(text, write, run_forge, tmp_path):
    write("tickets.csv", "text,expected_topic\nI was charged twice.,billing\n")
    write("reviews.csv", "text\nIt leaks.\n")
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
    quoted = re.findall(r"`((?:input|stages|metrics|files): \{.*?\})`", MANUAL)
    quoted += [f"endpoints: {{{line}}}" for line in re.findall(r"`(local: \{.*?\})`", MANUAL)]
    assert len(quoted) > 5
    for text in quoted:
        Draft202012Validator(SCHEMA).validate(forge.load_yaml(text, "fragment"))


def test_the_reference_names_every_key():
    reference = (ROOT / "docs/reference/pipeline.md").read_text("utf-8")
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


def test_the_index_lists_every_page():
    index = ROOT / "docs/README.md"
    listed = {(index.parent / path).resolve() for path, _ in links(index)}
    assert set(PAGES) - listed == {ROOT / "README.md", index}


@pytest.mark.parametrize(
    "page", [*PAGES, ROOT / "benchmarks/README.md", *sorted(ROOT.glob("examples/*/*.md"))], ids=name_of
)
def test_links_lead_somewhere(page):
    for path, anchor in links(page):
        target = page.parent / (path or page.name)
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_pages_that_the_product_names_exist():
    folders = ("engine", "plugins", "schemas", "pipelines", "examples")
    files = [
        file
        for folder in folders
        for file in (ROOT / folder).rglob("*")
        if file.suffix in (".py", ".json", ".yaml", ".js")
    ]
    named = {page for file in files for page in re.findall(r"\bdocs/[\w/-]+\.md", file.read_text("utf-8"))}
    assert named
    assert {page for page in named if not (ROOT / page).exists()} == set()
