"""A plugin's fault after a send costs no paid reply."""

import textwrap

import pytest

from forge.testing import Answer, Failure, Usage

ROWS = "input: [{n: 1}, {n: 2}, {n: 3}]\n"
ASK = ROWS + "steps: {reply: {prompt: 'Row {{ n }}'}}\n"
PRELUDE = """
import forge

def fail(*args):
    raise OSError("the sink is gone")

class Wrapper:
    def __init__(self, context):
        self.inner = context.builtin()

    def __getattr__(self, name):
        return getattr(self.inner, name)

@forge.hookimpl
def forge_STAGE():
    return {"mine": Mine}
"""
FAILING_RELEASE = """
class Slot:
    shared_prefix = 0
    release = fail

class Mine(Wrapper):
    async def acquire(self, request, targets, arrival):
        slot = Slot()
        slot.target = targets[0]
        return slot
"""


@pytest.fixture
def swap(write):
    def swap(stage, code):
        write("hooks.py", PRELUDE.replace("STAGE", stage) + textwrap.dedent(code))
        return f"plugins: [hooks.py]\nstages: {{{stage}: mine}}\n"

    return swap


@pytest.mark.parametrize(
    ("stage", "code"),
    [
        *(
            ("metrics", f"class Mine(Wrapper): {method} = fail")
            for method in ("attempted", "queued", "listing", "exposition")
        ),
        ("preflight", "class Mine(Wrapper): verify = fail"),
        ("semaphore", FAILING_RELEASE),
    ],
)
def test_the_fault_is_logged_once_and_the_run_goes_on(swap, run, fake_server, stage, code):
    server = fake_server()
    result = run(swap(stage, code) + ASK, server, "--metrics-file", "run.prom")
    assert (result.exit_code, [row["reply"] for row in result.rows]) == (0, ["Row 1", "Row 2", "Row 3"])
    assert result.stderr.count("the sink is gone") == 1
    assert f"the {stage} stage" in result.stderr
    assert (run(ASK, server).exit_code, len(server.calls)) == (0, 3)


def test_metrics_that_fail_on_a_fallback_or_a_refusal(swap, run, fake_server):
    server = fake_server(
        lambda call: Failure(402) if call.body["model"] == "fake" else call.prompt.replace("Row 2", ""),
        models=("fake", "spare"),
    )
    text = swap("metrics", "class Mine(Wrapper): fell_back = refused = fail") + ASK
    result = run(text + "models: {fake: {fallback: [spare]}}", server)
    assert [row["_forge"]["status"] for row in result.rows] == ["ok", "failed", "ok"]
    assert result.rows[1]["_forge"]["error"]["code"] == "EMPTY_RESPONSE"


def test_metrics_that_exit_end_nothing(swap, run, fake_server):
    code = "import sys\nclass Mine(Wrapper): attempted = lambda *_: sys.exit(9)"
    result = run(swap("metrics", code) + ASK, fake_server())
    assert (result.exit_code, len(result.rows), result.stderr.count("SystemExit")) == (0, 3, 1)


def test_metrics_need_only_some_of_the_methods(swap, run, fake_server, tmp_path):
    code = """
    class Mine:
        def __init__(self, context): pass
        def attempted(self, attempt):
            with open("sends", "a") as file:
                file.write("x")
    """
    result = run(swap("metrics", code) + ASK, fake_server(), "--metrics-file", "run.prom")
    assert (result.exit_code, (tmp_path / "sends").read_text()) == (0, "xxx")


def test_metrics_with_none_of_the_methods_are_refused(swap, run, fake_server):
    result = run(swap("metrics", "def Mine(context): pass") + ASK, fake_server())
    assert (result.exit_code, "has none of attempted" in result.stderr) == (70, True)


def test_a_cut_prompt_is_still_caught_when_a_plugins_verify_fails(swap, run, fake_server):
    server = fake_server(Answer("ok", usage=Usage(5000, 1)))
    text = swap("preflight", "class Mine(Wrapper): verify = fail") + ASK
    result = run(text + "models: {fake: {context_window: 4096}}", server)
    assert {row["_forge"]["error"]["code"] for row in result.rows} == {"OVERFLOW"}


def test_a_step_whose_listener_fails_loses_its_row_but_not_the_reply(write, run, fake_server):
    code = """
    import forge

    def listening(setup):
        asker = setup.asker()

        async def step(context):
            return await asker(context, [forge.Message("user", "Hi")], on_event=lambda event: %s)

        return step

    @forge.hookimpl
    def forge_steps():
        return {"listening": listening}
    """
    server, text = fake_server(), "plugins: [%s]\nsteps: {reply: {uses: listening}}"
    write("broken.py", code % "1 / 0")
    write("mended.py", code % "None")
    assert "ZeroDivisionError" in run(text % "broken.py", server).rows[0]["_forge"]["error"]["message"]
    assert (run(text % "mended.py", server).rows[0]["reply"], len(server.calls)) == ("Hi", 1)


NO_LIST = """
class Framing(forge.dialects.Lines):
    def end(self): pass

class Mine(Wrapper):
    def translator(self, target, streamed):
        return forge.dialects.JsonTranslator(forge.dialects.PartialReply(), Framing(), print)
"""


@pytest.mark.parametrize(
    ("stage", "code", "message"),
    [
        ("preflight", "class Mine(Wrapper): check = lambda *_: None", "preflight stage 'mine' must be async"),
        (
            "fallback",
            "class Mine(Wrapper): chain = lambda self, *given: self.inner.chain(*given)[0]",
            "chain of the fallback stage 'mine' must give a list of pools",
        ),
        ("translation", "import forge.dialects" + NO_LIST, "end of the framing Framing in hooks must give a"),
    ],
)
def test_a_result_off_the_protocol_names_the_plugin_and_the_rule(
    swap, run, fake_server, stage, code, message
):
    result = run(swap(stage, code) + ASK, fake_server(), stream=False)
    assert (result.exit_code, "Traceback" in result.stderr) == (70, False), result.stderr
    assert message in result.stderr


def test_a_plain_method_may_hand_on_a_coroutine(swap, run, fake_server):
    code = "class Mine(Wrapper): check = lambda self, *given: self.inner.check(*given)"
    assert run(swap("preflight", code) + ASK, fake_server()).exit_code == 0
