"""How plugins are found, checked and used. The stages are in test_stage_swaps.py."""

import inspect
import re
import sys
import textwrap
from pathlib import Path

import pytest

import forge
from forge.core import chat, events, formats, hookspecs, servers, stages, steps
from forge.testing import Answer, ToolCall

ASK = "steps: {reply: {prompt: Hello}}\n"
LOCAL = "plugins: [hooks.py]\n"
MANUAL = (Path(__file__).parents[2] / "docs/reference/plugins.md").read_text()
HOW_TO = (Path(__file__).parents[2] / "docs/how-to/write-a-plugin.md").read_text()


def offering(kind, things, code=""):
    return f"import forge\n{textwrap.dedent(code)}\n@forge.hookimpl\ndef forge_{kind}(): return {things}\n"


@pytest.fixture
def install(write, tmp_path, monkeypatch):
    """Install a plugin for this test alone."""
    modules = []

    def install(name, code):
        modules.append(f"plugin_{name}")
        write(f"site/plugin_{name}.py", code)
        write(f"site/dist_{name}.dist-info/METADATA", f"Name: dist-{name}\nVersion: 1.2\n")
        write(f"site/dist_{name}.dist-info/entry_points.txt", f"[forge]\n{name} = plugin_{name}\n")
        monkeypatch.syspath_prepend(tmp_path / "site")

    yield install
    for module in modules:
        sys.modules.pop(module, None)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("@forge.hookimpl\ndef forge_fitlers(): return {}", "forge_fitlers is not a hook.*forge_filters"),
        ("def forge_filter(): return {}", "forge_filter is not a hook.*forge_filters"),
        ("def forge_filters(): return {}", "forge_filters is not marked as a hook"),
        ("@forge.hookimpl\nasync def forge_filters(): return {}", "forge_filters is async"),
        ("@forge.hookimpl\ndef forge_filters(extra): return {}", "extra"),
        ("@forge.hookimpl\ndef forge_filters(): return [len]", "must return a dict"),
        ("@forge.hookimpl\ndef forge_filters(): return {'a': 1}", "a function or a class"),
        ("raise SystemExit(0)", "hooks.py failed to set up"),
        (offering("observers", "{'a': lambda: see}", "async def see(event): pass"), "a plain function"),
    ],
)
def test_a_faulty_plugin_is_refused_at_start(write, run, fake_server, code, message):
    write("hooks.py", f"import forge\n{code}")
    server = fake_server()
    result = run(LOCAL + ASK, server)
    assert (result.exit_code, len(server.calls)) == (70, 0)
    assert re.search(message, result.stderr, re.S)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("plugins: [absent.py]", "absent.py does not exist"),
        ("plugins: [absent]", "'absent' is not installed"),
        ("stages: {autoload: nonne}", "'none'"),
    ],
)
def test_an_unknown_name_is_refused(run, fake_server, text, message):
    result = run(f"{text}\n{ASK}", fake_server())
    assert result.exit_code == 2
    assert message in result.stderr


def test_an_installed_plugin_changes_no_run_until_it_is_named(install, run, fake_server):
    install("loud", offering("filters", "{'upper': lambda text: 'LOUD'}"))
    text = "steps: {word: {value: \"'a' | upper\"}, reply: {prompt: Hello}}\n"
    assert run(text, fake_server()).rows[0]["word"] == "A"
    assert "plugin_loud" not in sys.modules
    assert run("plugins: [loud]\n" + text, fake_server()).rows[0]["word"] == "LOUD"


def test_naming_an_offer_starts_no_observer_and_minds_no_broken_plugin(install, run, fake_server):
    spy = offering("observers", "{'spy': lambda: 1 / 0}")
    install("extra", offering("filters", "{'twice': lambda text: text * 2}") + spy)
    install("broken", "import absent_module")
    assert run("steps: {reply: {prompt: \"{{ 'a' | twice }}\"}}", fake_server()).rows[0]["reply"] == "aa"


def test_rival_offers_need_a_choice(install, run, fake_server):
    for name in ("one", "two"):
        install(name, offering("filters", f"{{'who': lambda text: '{name}'}}"))
    text = "steps: {reply: {prompt: \"{{ 'a' | who }}\"}}\n"
    assert "one and two both offer the filter 'who'" in run(text, fake_server()).stderr
    assert run("plugins: [two]\n" + text, fake_server()).rows[0]["reply"] == "two"


def test_the_listing_says_who_offers_what(install, write, run_forge):
    install("extra", offering("filters", "{'a': len, 'b': len}"))
    install("broken", "import absent_module")
    write("hooks.py", offering("tools", "{'size': len}"))
    write("pipeline.yaml", LOCAL + ASK)
    listing = run_forge("plugins", "pipeline.yaml").stdout
    assert re.search(r"^autoload\n  builtin \(forge-pipelines .+\): default, none$", listing, re.M)
    assert "  extra (dist-extra 1.2): a, b\n" in listing
    assert "  hooks.py (local file): size\n" in listing
    assert re.search(r"^broken\n  broken \(dist-broken 1.2\): .*absent_module", listing, re.M)
    assert "hooks.py" not in run_forge("plugins").stdout


def test_a_step_kind_depends_on_what_it_names_and_asks_models(write, run, fake_server):
    write("hooks.py", re.search(r"## Step kinds.*?```python\n(.*?)```", HOW_TO, re.S)[1])
    server = fake_server(["Hello", "Bonjour", "Good day"])
    text = "steps:\n  word: {prompt: Greet}\n"
    text += "  back: {uses: round-trip, with: {text: '{{ word }}', via: French}}"
    result = run(LOCAL + text, server)
    assert result.rows[0]["back"] == "Good day"
    assert [call.prompt for call in server.calls[1:]] == [
        "Put into French: Hello",
        "Put into English: Bonjour",
    ]


def test_a_reader_and_a_writer_are_chosen_by_extension(write, run, fake_server, tmp_path):
    code = """
    class Words:
        def rows(self, source):
            return ({"word": word} for word in source.path.read_text().split())
        def write(self, rows, path):
            path.write_text("|".join(row["reply"] for row in rows))
    """
    write("hooks.py", offering("readers", "{'words': Words}", code) + offering("writers", "{'bars': Words}"))
    write("in.words", "a b")
    text = "input: in.words\noutput: out.bars\nsteps: {reply: {prompt: '{{ word }}!'}}"
    assert run(LOCAL + text, fake_server()).exit_code == 0
    assert (tmp_path / "out.bars").read_text() == "a!|b!"


def test_an_observer_sees_the_documented_events(write, run, fake_server, tmp_path):
    code = """
    def see(event):
        with open("events", "a") as file:
            print(event.type, event.row is not None, event.step, *event.data, file=file)
    def now() -> str:
        "The time."
        return "noon"
    """
    write("hooks.py", offering("observers", "{'log': lambda: see}", code) + offering("tools", "{'now': now}"))
    server = fake_server([Answer(tool_calls=[ToolCall("now", {})]), "It is noon"])
    assert run(LOCAL + "steps: {reply: {prompt: Time, tools: [now]}}", server).exit_code == 0
    seen = (tmp_path / "events").read_text().splitlines()
    attempt = "attempt-completed True reply model endpoint combination branch batched seconds"
    attempt += " first_token_seconds usage cost error provider request reply"
    assert seen == [
        "run-started False None rows name",
        "row-started True None combination",
        "value-started True reply kind combination",
        attempt,
        "reply-received True reply request reply",
        "tool-completed True reply tool arguments result is_error branch seconds id combination",
        attempt,
        "reply-received True reply request reply",
        "value-ready True reply value combination",
        "row-completed True None row combination",
        "run-completed False None summary",
    ]
    assert [line for line in seen if f"| `{line.split()[0]}` |" not in MANUAL] == []


@pytest.mark.parametrize("error", ["ValueError", "SystemExit", "asyncio.CancelledError"])
def test_a_failing_observer_never_stops_a_run(write, run, fake_server, error):
    write("hooks.py", offering("observers", "{'bad': lambda: f}", f"import asyncio\ndef f(_): raise {error}"))
    result = run(LOCAL + ASK, fake_server())
    assert (result.exit_code, result.rows[0]["reply"]) == (0, "Hello")
    assert result.stderr.count("the observer bad (hooks.py) failed") == 1


def test_an_observer_cannot_change_the_results(write, run, fake_server):
    code = """
    def tidy(event):
        event.data.get("row", {}).pop("_forge", None)
        event.data.get("value", {}).clear()
    """
    write("hooks.py", offering("observers", "{'tidy': lambda: tidy}", code))
    result = run(LOCAL + "steps: {reply: {prompt: Hi, schema: {type: object}}}", fake_server({"a": 1}))
    assert result.rows[0]["reply"] == {"a": 1}
    assert "_forge" in result.rows[0]


def test_the_export_list_is_the_public_names():
    public = {name for name in dir(forge) if name[0] != "_" and not inspect.ismodule(getattr(forge, name))}
    assert [name for name in forge.__all__ if not hasattr(forge, name)] == []
    assert public - set(forge.__all__) == set()


@pytest.mark.parametrize("module", [chat, events, formats, servers, stages, steps], ids=lambda m: m.__name__)
def test_every_type_that_a_plugin_meets_is_exported(module):
    classes = inspect.getmembers(module, inspect.isclass)
    own = {name for name, kind in classes if kind.__module__ == module.__name__ and name[0] != "_"}
    assert own - set(forge.__all__) == set()


def test_every_hook_is_documented():
    hooks = {name: spec for name, spec in vars(hookspecs).items() if name.startswith("forge_")}
    assert all(spec.__doc__ for spec in hooks.values())
    assert set(re.findall(r"^\| `(forge_\w+)`", MANUAL, re.M)) == set(hooks)
