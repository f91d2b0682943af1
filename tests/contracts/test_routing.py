"""A plan and a run choose the same model."""

import json
import re

import pytest

SMALL = {"context_window": 100}
CHAINS = {
    "the first fits": ({"a": {"fallback": ["b"], "on_overflow": ["c"]}}, "abc", "a"),
    "the first is not listed": ({"a": {"fallback": ["b", "c"]}}, "bc", "b"),
    "two are not listed": ({"a": {"fallback": ["b", "c"]}}, "c", "c"),
    "overflow passes a fallback by": ({"a": SMALL | {"fallback": ["b"], "on_overflow": ["c"]}}, "abc", "c"),
    "the rest of on_overflow": ({"a": SMALL | {"on_overflow": ["b", "c"]}, "b": SMALL}, "abc", "c"),
    "an unlisted overflow model": ({"a": SMALL | {"on_overflow": ["b", "c"]}}, "ac", "c"),
    "an overflow model's own comes first": (
        {"a": SMALL | {"on_overflow": ["b", "c"]}, "b": SMALL | {"on_overflow": ["d"]}},
        "abcd",
        "d",
    ),
    "a fallback overflows": ({"a": {"fallback": ["b"]}, "b": SMALL | {"on_overflow": ["c"]}}, "bc", "c"),
    "none fits": ({"a": SMALL | {"on_overflow": ["b"]}, "b": SMALL}, "ab", None),
    "a fallback is no overflow model": ({"a": SMALL | {"fallback": ["b"]}}, "ab", None),
}


@pytest.mark.parametrize(("models", "listed", "chosen"), CHAINS.values(), ids=CHAINS)
def test_plan_and_run_agree(pipeline, run_forge, fake_server, models, listed, chosen):
    server = fake_server(lambda call: call.model, models=list(listed))
    models = {name: {} for name in "abcd"} | models
    pipeline(
        f"endpoints: {{main: {{url: '{server.url}'}}}}\nmodels: {json.dumps(models)}\n"
        f"steps: {{s: {{model: a, prompt: {'word ' * 900}}}}}"
    )
    planned = run_forge("plan", "pipeline.yaml").stdout
    (row,) = run_forge("run", "pipeline.yaml").rows
    expected = [chosen] if chosen else []
    # No model has a price, so the plan names the one that it counted.
    assert re.findall(r"The cost leaves out (\w)", planned) == expected
    assert [call.model for call in server.calls] == expected
    assert ("would overflow" in planned, row.get("s")) == (chosen is None, chosen)
