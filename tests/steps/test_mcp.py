"""MCP servers as tools, against a real server."""

import json
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import forge
from forge.testing import Answer, ToolCall

SHOP = Path(__file__).parents[1] / "support/mcp_shop.py"
STDIO = {"command": [sys.executable, "shop.py"]}
TOKEN = "shop-token-of-ours"
PRICE = 'shop_price {"part": "tyre", "quantity": 2}'


def obey(call):
    """Calls the tool that the prompt names, and answers with what it is told."""
    if call.messages[-1]["role"] == "tool":
        return f"Told {call.messages[-1]['content']}"
    name, _, arguments = call.prompt.partition(" ")
    return Answer(tool_calls=[ToolCall(name, json.loads(arguments or "{}"))])


def job(*orders, shop=STDIO, tools=("shop.*",), **more):
    step = {"prompt": "{{ order }}", "tools": tools}
    keys = {"mcp": {"shop": shop}, "input": [{"order": each} for each in orders], "steps": {"said": step}}
    return "".join(f"{key}: {json.dumps(value)}\n" for key, value in (keys | more).items())


def errors(result):
    return [(row["_forge"]["error"] or {}).get("message") for row in result.rows]


def lines(path):
    return path.read_text().split() if path.exists() else []


def survivors(folder):
    def is_alive(pid):
        try:
            return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return list(filter(is_alive, lines(folder / "pids")))


@pytest.fixture
def server(fake_server, tmp_path):
    shutil.copy(SHOP, tmp_path / "shop.py")
    return fake_server(obey)


@pytest.fixture
def over_http(server, tmp_path):
    with subprocess.Popen([*STDIO["command"], "http"], cwd=tmp_path, stdout=subprocess.PIPE) as process:
        url = f"http://127.0.0.1:{int(process.stdout.readline())}/mcp"
        yield {"url": url, "headers": {"Authorization": "Bearer open-sesame"}}
        process.kill()


def test_a_model_calls_a_servers_tools_and_hears_their_errors(run, server, tmp_path):
    result = run(job(PRICE, 'shop_price {"part": "kite"}', "shop_price {}", "shop_photo"), server)
    assert result.exit_code == 0, result.stderr
    priced, unsold, unfit, photo = (row["said"] for row in result.rows)
    assert (priced, photo) == ("Told 64", "Told [image content that cannot be shown]")
    assert "we sell no kite" in unsold
    assert "Field required" in unfit
    assert ["tool_errors" in row["_forge"]["steps"]["said"] for row in result.rows] == [
        False,
        True,
        True,
        False,
    ]
    offered = {each["function"]["name"]: each["function"] for each in server.calls[0].body["tools"]}
    assert offered["shop_price"]["description"] == "The price of so many of one part."
    assert offered["shop_price"]["parameters"]["required"] == ["part"]
    assert "shop.photo gave image content" in result.stderr
    assert "Traceback" not in result.stderr
    assert (len(lines(tmp_path / "pids")), survivors(tmp_path)) == (1, [])


def test_results_are_stored_and_only_a_run_starts_the_server(run, run_forge, pipeline, server, tmp_path):
    text = job(PRICE, tools=["shop.price"])
    pipeline(text, server)
    assert run_forge("validate", "pipeline.yaml").exit_code == 0
    plan = run_forge("plan", "pipeline.yaml")
    assert (plan.exit_code, lines(tmp_path / "pids")) == (0, [])
    assert "No run has listed the tools of 'shop'" in plan.stderr

    first = run(text, server)
    assert [each["function"]["name"] for each in server.calls[0].body["tools"]] == ["shop_price"]
    assert run_forge("store", "prune", "pipeline.yaml", "--unused").stdout.startswith("Dropped 0 ")
    assert "Told 64" in run_forge("store", "show", "pipeline.yaml", "--row", "1").stdout
    assert len(lines(tmp_path / "pids")) == 1

    (tmp_path / "closed").touch()
    stored = run(text, server)
    assert (stored.stdout, len(server.calls), lines(tmp_path / "priced")) == (first.stdout, 2, ["tyre"])
    assert "the shop is closed" in stored.stderr

    (tmp_path / "closed").unlink()
    (tmp_path / "shop.py").write_text(SHOP.read_text().replace("32 *", "40 *"))
    assert run(text, server).rows[0]["said"] == "Told 80"


def test_it_gets_only_its_own_keys_and_they_are_written_nowhere(run_forge, pipeline, server, tmp_path):
    shop = STDIO | {"env": {"SHOP_TOKEN": "${MINE}", "DB": "pg://me:${WORD}@db/shop", "TOWN": "Leeds"}}
    pipeline(job("shop_variables", shop=shop), server, api_key_env="MODEL_KEY")
    env = {"MINE": TOKEN, "WORD": "swordfish", "MODEL_KEY": "model-key-of-ours"}
    result = run_forge("run", "pipeline.yaml", "--report", "report.html", env=env)
    seen = json.loads(result.rows[0]["said"].removeprefix("Told "))
    assert [seen[name] for name in shop["env"]] == ["***", "pg://me:***@db/shop", "Leeds"]
    assert seen.keys().isdisjoint(env)

    pipeline(job("shop_die", shop=shop), server)
    died = run_forge("run", "pipeline.yaml", env=env)
    assert "fatal: *** has expired | (exit code 7)" in errors(died)[0]
    written = [path.read_bytes().decode(errors="replace") for path in tmp_path.rglob("*") if path.is_file()]
    for text in (*written, result.stderr, died.stderr, str([call.body for call in server.calls])):
        assert TOKEN not in text
        assert "swordfish" not in text

    pipeline(job("shop_variables", shop=shop), server)
    before = len(server.calls)
    assert run_forge("run", "pipeline.yaml", env=env | {"MINE": "the-next-token"}).stdout == result.stdout
    assert len(server.calls) == before


def test_a_server_that_died_is_started_again_for_the_next_call(run, server):
    result = run(job("shop_die", PRICE, shop=STDIO | {"max_concurrent": 1}), server, max_concurrent=1)
    assert [row["said"] for row in result.rows] == [None, "Told 64"]
    assert errors(result)[0].startswith("the MCP server 'shop' failed in 'die': ")


def test_a_server_that_hangs_fails_every_row_without_a_timeout_for_each(run, over_http, server):
    shop = over_http | {"timeout": 1, "max_concurrent": 2}
    run(job(PRICE, shop=over_http), server)  # It has started, so a second is enough.
    began = time.monotonic()
    result = run(job(*["shop_dawdle"] * 40, shop=shop), server)
    assert result.exit_code == 3
    assert all("no answer within 1 s" in each for each in errors(result))
    assert time.monotonic() - began < 15


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM])
def test_no_child_outlives_forge(spawn_forge, pipeline, server, tmp_path, wait_until, ending):
    pipeline(job("shop_hang"), server)
    process = spawn_forge("run", "pipeline.yaml")
    wait_until((tmp_path / "hanging").exists)
    assert len(survivors(tmp_path)) == 2
    process.send_signal(ending)
    process.wait(30)
    wait_until(lambda: not survivors(tmp_path), 5)


@pytest.mark.parametrize(
    ("shop", "cause"),
    [
        ({"command": ["no-such-program"]}, "cannot run no-such-program"),
        ({"command": [sys.executable, "-c", "import time; time.sleep(100)"], "timeout": 0.3}, "within 0.3 s"),
    ],
)
def test_a_server_that_does_not_start_fails_rows_before_any_call(run, server, shop, cause):
    result = run(job(PRICE, PRICE, shop=shop), server)
    assert (result.exit_code, server.calls) == (3, [])
    assert all(cause in each for each in errors(result))


def test_over_http(run, server, over_http):
    assert "HTTP 401" in errors(run(job(PRICE, shop={"url": over_http["url"]}), server))[0]
    assert run(job(PRICE, shop=over_http), server).rows[0]["said"] == "Told 64"

    calls = len(server.calls)
    misspelt = run(job(PRICE, shop=over_http, tools=["shop.prise"]), server)
    assert (misspelt.exit_code, len(server.calls)) == (3, calls)
    assert "Did you mean 'price'?" in misspelt.stderr

    offered = run(job(PRICE, shop=over_http, defaults={"run_tools": False}), server)
    assert offered.rows[0]["said"]["calls"][0]["name"] == "shop_price"

    assert "failed in 'die'" in errors(run(job("shop_die", shop=over_http), server))[0]
    assert "ConnectError" in errors(run(job(PRICE, shop=over_http), server, "--fresh"))[0]


def test_tasks_share_a_server_until_the_client_closes(write, pipeline, server, tmp_path):
    write("tasks/ask.yaml", job(shop={"command": [sys.executable, "../shop.py"]}))
    with forge.Client(pipeline("", server)) as client:
        for quantity in (1, 2):
            order = PRICE.replace("2", str(quantity))
            assert client.execute("ask", {"order": order})["said"] == f"Told {32 * quantity}"
    assert (len(lines(tmp_path / "tasks/pids")), survivors(tmp_path / "tasks")) == (1, [])


def test_a_chats_agent_uses_them(run_forge, pipeline, server, tmp_path):
    plan = {
        "title": "T",
        "overview": "O",
        "steps": [{"title": "Price", "specialist": "clerk", "sub_steps": ["Ask"]}],
    }
    server.script = [plan, Answer(tool_calls=[ToolCall("shop_price", {"part": "tyre"})]), "32", "It is 32"]
    team = {
        "goal": "Price",
        "review": False,
        "specialists": {"clerk": {"system": "Go.", "tools": ["shop.price"]}},
    }
    pipeline(job(steps={"said": {"uses": "agent", "with": team}}), server)
    result = run_forge("chat", "pipeline.yaml", input="/agent on\nA tyre?\n")
    assert (result.stdout, server.calls[2].messages[-1]["content"]) == ("It is 32\n", "32")
    assert survivors(tmp_path) == []


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"shop": {}}, "either 'command' or 'url'"),
        ({"shop": STDIO | {"headers": {"A": "b"}}}, "'headers' needs 'url'"),
        ({"shop": {"url": "shop"}}, "not an http or https address"),
        ({"shop": {"command": "python shop.py"}}, "mcp.shop.command"),
        ({"shop": STDIO | {"env": {"A": "${NOT_SET}"}}}, "NOT_SET is not set"),
        ({"tools": ["shp.price"]}, "Did you mean 'shop'?"),
    ],
)
def test_a_mistake_comes_before_anything_starts(run, server, tmp_path, keys, cause):
    result = run(job(PRICE, **keys), server)
    assert (result.exit_code, server.calls, lines(tmp_path / "pids")) == (2, [], [])
    assert cause in result.stderr


@pytest.mark.ray
def test_on_ray_the_driver_holds_the_server(run, server, tmp_path):
    result = run(
        job(PRICE, "shop_variables", shop=STDIO | {"env": {"SHOP_TOKEN": TOKEN}}), server, "--ray", "local"
    )
    assert result.rows[0]["said"] == "Told 64"
    assert '"SHOP_TOKEN": "***"' in result.rows[1]["said"]
    assert (len(lines(tmp_path / "pids")), survivors(tmp_path)) == (1, [])
