"""Tools, through the command, on each dialect."""

import json
import textwrap

import pytest

from forge.testing import Answer, Failure, ToolCall

TOOLS = '''
import asyncio, dataclasses, enum, itertools, sys, threading
from typing import Annotated, Literal
import msgspec, forge

def note(name):
    with open("ran", "a") as file:
        print(name, file=file)

def add(a: int, b: int = 1) -> int:
    """Add two numbers."""
    note("add")
    return a + b

class Size(enum.Enum):
    SMALL = "small"
    LARGE = "large"

@dataclasses.dataclass
class Box:
    title: str
    size: Size

def pack(boxes: list[Box], note: Annotated[str, msgspec.Meta(description="For the driver")] = "") -> Box:
    return boxes[0] if boxes[0].size is Size.LARGE else None

barrier = threading.Barrier(2)
def meet(name: str) -> str:
    barrier.wait(30)
    return name

tickets = itertools.count()
async def ticket() -> int:
    note("ticket")
    number = next(tickets)
    await asyncio.sleep(0.05)
    return number

async def misbehave(how: Literal["raise", "exit", "object", "surrogate", "leak"]) -> object:
    if how == "raise":
        raise OSError("the disk is gone")
    if how == "exit":
        sys.exit(0)
    return {"object": object(), "surrogate": "a\\udc80b", "leak": "key sk-0123456789abcdef"}[how]

@forge.hookimpl
def forge_tools():
    return {each.__name__: each for each in (add, pack, meet, ticket, misbehave)}
'''
KINDS = {"openai": "generic", "anthropic": "anthropic", "ollama": "ollama"}
SCHEMA = "schema: {type: object, properties: {sum: {type: integer}}, required: [sum]}"


def calling(name, *arguments):
    return Answer(tool_calls=[ToolCall(name, each) for each in arguments])


def step(tools, keys=""):
    return f"plugins: [tools.py]\nsteps:\n  reply: {{prompt: Go, tools: [{tools}], {keys}}}\n"


def results(call):
    """The tools' results in a request, in order."""
    if call.api != "anthropic":
        return [each["content"] for each in call.messages if each["role"] == "tool"]
    contents = [each["content"] for each in call.body["messages"] if isinstance(each["content"], list)]
    return [part["content"] for parts in contents for part in parts if part["type"] == "tool_result"]


@pytest.fixture(params=KINDS)
def api(request):
    return request.param


@pytest.fixture
def server(api, fake_server):
    return fake_server(kind=KINDS[api], window=100_000)


@pytest.fixture
def ask(api, server, run, write):
    write("tools.py", TOOLS)

    def ask(text, script, *args, **endpoint):
        server.script = script
        result = run(text, server, *args, api=api, **endpoint)
        assert {call.api for call in server.calls} == {api}
        return result

    return ask


@pytest.fixture
def ran(tmp_path):
    (tmp_path / "ran").touch()
    return lambda: (tmp_path / "ran").read_text().split()


def add_once(call):
    return f"It is {results(call)[0]}" if results(call) else calling("add", {"a": 2, "b": 3})


def test_schemas_come_from_signatures(ask, server):
    box = {"title": "hats", "size": "large"}
    assert ask(step("add, pack"), [calling("pack", {"boxes": [box]}), "Done"]).exit_code == 0
    add, pack = [tool.get("function", tool) for tool in server.calls[0].body["tools"]]
    assert (add["name"], add["description"]) == ("add", "Add two numbers.")
    assert add.get("parameters", add.get("input_schema")) == {
        "type": "object",
        "properties": {"a": {"type": "integer"}, "b": {"type": "integer", "default": 1}},
        "required": ["a"],
        "additionalProperties": False,
    }
    fields = pack.get("parameters", pack.get("input_schema"))["properties"]
    assert fields["note"]["description"] == "For the driver"
    assert fields["boxes"]["items"]["properties"] == {
        "title": {"type": "string"},
        "size": {"enum": ["large", "small"]},
    }
    assert json.loads(results(server.calls[1])[0]) == box


def test_bad_arguments_go_back_to_the_model_and_never_reach_the_tool(ask, server, ran):
    script = [calling("add", {"a": "2"}, {}, {"a": 1, "c": 2}, {"a": 2}), calling("ad", {}), "Three"]
    assert ask(step("add"), script).rows[0]["reply"] == "Three"
    wrong_type, missing, unknown, good, no_tool = results(server.calls[2])
    assert "Expected `int`, got `str` - at `$.a`" in wrong_type
    assert "missing required field `a`" in missing
    assert "unknown field `c`" in unknown
    assert "Did you mean 'add'?" in no_tool
    assert (good, ran()) == ("3", ["add"])


@pytest.mark.parametrize("api", ["openai", "anthropic"])  # Ollama sends arguments already parsed.
def test_malformed_arguments_go_back_to_the_model(ask, server, ran):
    assert ask(step("add"), [calling("add", '{"a": 2,'), "Sorry"]).rows[0]["reply"] == "Sorry"
    assert "Error" in results(server.calls[1])[0]
    assert ran() == []


def test_calls_run_side_by_side_and_are_answered_in_order(ask, server):
    assert ask(step("meet"), [calling("meet", {"name": "a"}, {"name": "b"}), "Met"]).exit_code == 0
    assert results(server.calls[1]) == ["a", "b"]


def test_a_tools_failure_goes_back_to_the_model(ask, server, api, monkeypatch):
    monkeypatch.setenv("KEY", "sk-0123456789abcdef")
    ways = [{"how": how} for how in ("raise", "exit", "object", "surrogate", "leak")]
    result = ask(step("misbehave"), [calling("misbehave", *ways), "Sorry"], api_key_env="KEY")
    assert result.rows[0]["reply"] == "Sorry"
    raised, exited, unencodable, surrogate, leak = results(server.calls[1])
    assert "OSError: the disk is gone" in raised
    assert "SystemExit" in exited
    assert "TypeError" in unencodable
    assert surrogate == "a?b"
    assert "0123456789" not in leak
    if api == "anthropic":
        flags = [part.get("is_error", False) for part in server.calls[1].body["messages"][-1]["content"]]
        assert flags == [True, True, True, False, False]


def test_max_turns_fails_the_row_and_the_next_run_asks_again(ask, server, ran):
    result = ask(step("add", "max_turns: 2"), calling("add", {"a": 1}))
    error = result.rows[0]["_forge"]["error"]
    assert (result.exit_code, error["code"]) == (3, "STEP")
    assert "max_turns" in error["message"]
    assert (len(server.calls), len(ran())) == (3, 2)
    assert ask(step("add", "max_turns: 2"), add_once).rows[0]["reply"] == "It is 5"


def test_a_schema_holds_for_the_last_reply_and_repairs_spend_no_turn(ask, server):
    script = ["Let me see", calling("add", {"a": 2, "b": 3}), "five", {"sum": 5}]
    row = ask(step("add", f"max_turns: 1, {SCHEMA}"), script).rows[0]
    assert (row["reply"], row["_forge"]["steps"]["reply"]["repairs"]) == ({"sum": 5}, 2)
    first = server.calls[0]
    assert first.body["tools"]
    assert '"sum"' in (json.dumps(first.body["output_config"]) if first.api == "anthropic" else first.system)
    assert not first.body.keys() & {"response_format", "format"}  # A grammar would rule out the tools.


def test_a_resumed_run_repeats_no_tool_and_no_reply(ask, server, ran):
    def refusing(call):
        return Failure(400, "not now") if results(call) else add_once(call)

    assert ask(step("add"), refusing).exit_code == 3
    resumed = ask(step("add"), add_once)
    assert resumed.rows[0]["reply"] == "It is 5"
    assert ask(step("add"), add_once).stdout == resumed.stdout
    assert (len(server.calls), len(ran())) == (3, 1)
    ask(step("add"), add_once, "--fresh")
    assert (len(server.calls), len(ran())) == (5, 2)


def test_an_edited_tool_runs_again_and_only_a_new_result_costs_a_call(ask, server, write, ran):
    ask(step("add"), add_once)
    write("tools.py", TOOLS.replace("a + b", "b + a + 0"))
    assert ask(step("add"), add_once).rows[0]["reply"] == "It is 5"
    assert (len(server.calls), len(ran())) == (2, 2)
    write("tools.py", TOOLS.replace("a + b", "a * b"))
    assert ask(step("add"), add_once).rows[0]["reply"] == "It is 6"
    assert len(server.calls) == 3


def test_a_tool_runs_again_after_an_edit_to_a_file_that_it_imports(ask, write):
    write("tools.py", "import sums\n" + textwrap.dedent(TOOLS).replace("a + b", "sums.of(a, b)"))
    for sign, answer in ("+", "It is 5"), ("*", "It is 6"):
        write("sums.py", f"def of(a, b): return a {sign} b")
        assert ask(step("add"), add_once).rows[0]["reply"] == answer


@pytest.mark.parametrize(("temperature", "distinct"), [(0, 1), (1, 3)])
def test_rows_share_a_result_only_where_they_share_the_reply(ask, ran, temperature, distinct):
    def script(call):
        return results(call)[0] if results(call) else calling("ticket", {})

    text = "input: [{n: 1}, {n: 2}, {n: 3}]\n" + step("ticket", f"temperature: {temperature}")
    first = ask(text, script)
    assert len({row["reply"] for row in first.rows}) == distinct
    assert ask(text, script).stdout == first.stdout
    assert len(ran()) == distinct


@pytest.mark.parametrize(
    ("name", "signature", "cause"),
    [
        ("f", "x", "'x' must be a named parameter with a type"),
        ("f", "*x: int", "'x' must be a named parameter with a type"),
        ("f", "x: 'Missing'", "Missing"),
        ("f", "x: threading.Thread", "no usable signature"),
        ("f", "x: Tree", "contains itself"),
        ("my f", "x: int", "servers refuse the tool name"),
    ],
)
def test_an_unusable_tool_is_refused_before_any_call(run, write, fake_server, name, signature, cause):
    code = f"""
    import threading, typing, forge
    class Tree(typing.TypedDict):
        branches: "list[Tree]"
    def f({signature}): ...
    @forge.hookimpl
    def forge_tools(): return {{"{name}": f}}
    """
    write("tools.py", code)
    server = fake_server()
    result = run(step(name), server)
    assert (result.exit_code, server.calls) == (2, [])
    assert cause in result.stderr
