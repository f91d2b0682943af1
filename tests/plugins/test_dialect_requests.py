"""What each dialect sends, and what it learns from a refusal. UPDATE_SNAPSHOTS=1 rewrites the snapshots."""

import json
import os
from pathlib import Path

import pytest
from msgspec.structs import replace

from forge import (
    CallError,
    Endpoint,
    ErrorCode,
    HttpResponse,
    Image,
    Message,
    ModelInfo,
    ModelSettings,
    Request,
    ServerInfo,
    Target,
    Thought,
    ToolCall,
    ToolSpec,
)
from forge.core.settings import KeyCommand
from forge.dialects import api_url, key_headers
from forge_plugins.dialects.anthropic import AnthropicDialect
from forge_plugins.dialects.ollama import OllamaDialect
from forge_plugins.dialects.openai import OpenAIDialect

DIALECTS = {"openai": OpenAIDialect, "anthropic": AnthropicDialect, "ollama": OllamaDialect}
HI = (Message("user", "Hi"),)
SCHEMA = {"type": "object", "properties": {"topic": {"enum": ["a", "b"]}}, "required": ["topic"]}
OTHER_SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
TOOLS = (ToolSpec("add", "Adds.", OTHER_SCHEMA),)
PRESET = {"temperature": 0.7, "top_p": 0.9, "top_k": 50, "frequency_penalty": 0.1, "repeat_penalty": 1.1}
TOOL_TURNS = (
    Message("user", "Look", images=(Image("image/png", b"png"),)),
    Message(
        "assistant",
        "",
        thoughts=(
            Thought("hm", {"anthropic": {"signature": "s"}}),
            Thought("", {"anthropic": {"data": "d"}}),
        ),
        tool_calls=(ToolCall("a.1", "add", '{"n":1}', {"openai": {"extra_content": {"google": "g"}}}),),
    ),
    Message("tool", "too big", tool_call_id="a.1", is_error=True),
)
REQUESTS = {
    "preset": Request(HI, max_tokens=9, stop=("END",), optional=tuple(PRESET), **PRESET),
    "schema": Request((Message("system", "Sort."), *HI), schema=SCHEMA),
    "budget": Request(HI, reasoning_budget=3000),
    "no reasoning": Request(HI, reasoning_budget="none"),
    "tools": Request(TOOL_TURNS, tools=TOOLS),
}
OPENAI_KINDS = [
    "generic",
    "openai",
    "azure",
    "gemini",
    "openrouter",
    "lmstudio",
    "ollama",
    "llama-server",
    "vllm",
]
SERVERS = [
    *(("openai", kind, "m") for kind in OPENAI_KINDS),
    ("anthropic", "anthropic", "claude-haiku-4-5"),
    ("anthropic", "anthropic", "claude-opus-4-7"),
    ("anthropic", "llama-server", "m"),
    ("ollama", "ollama", "m"),
]


def target(kind="generic", model="m", info=None, url="http://host", **endpoint):
    return Target(
        Endpoint("e", url, **endpoint), model, ModelSettings(context_window=8192), ServerInfo(kind), info
    )


CLAUDE = target("anthropic", "claude-haiku-4-5")


def body(api, request, where):
    return DIALECTS[api](None).build(request, where).body


def refuse(dialect, request, where, message, times=1):
    """The body that follows a 400, which came for `times` calls that were all in flight."""
    sent = dialect.build(request, where)
    error = dialect.classify(
        HttpResponse(400, {}, json.dumps({"error": {"message": message}}).encode()), where
    )
    for _ in range(times):
        dialect.learn(error, sent, request, where)
    return dialect.build(request, where).body


@pytest.mark.parametrize(("api", "kind", "model"), SERVERS)
def test_bodies_match_their_snapshots(api, kind, model):
    built = {name: body(api, request, target(kind, model)) for name, request in REQUESTS.items()}
    path = Path(__file__).parent / "snapshots" / f"{api}-{kind if model == 'm' else model}.json"
    if os.environ.get("UPDATE_SNAPSHOTS"):
        path.write_text(json.dumps(built, indent=1) + "\n")
    assert built == json.loads(path.read_text())


@pytest.mark.parametrize(
    ("url", "base"),
    [
        ("http://h:1", "http://h:1/v1"),
        ("http://h/v1", "http://h/v1"),
        ("http://h/proxy", "http://h/proxy/v1"),
        ("http://h/api/v1", "http://h/api/v1"),
        ("http://h/v1beta/openai", "http://h/v1beta/openai"),
        ("http://h/v1/chat/completions", "http://h/v1"),
        ("http://h/chat/completions", "http://h"),
        ("http://h/v1/messages", "http://h/v1"),
        ("https://r.openai.azure.com", "https://r.openai.azure.com/openai/v1"),
        (
            "https://r.openai.azure.com/openai/deployments/d",
            "https://r.openai.azure.com/openai/deployments/d",
        ),
    ],
)
def test_urls_as_users_write_them(url, base):
    assert api_url(Endpoint("e", url), "models") == f"{base}/models"


def test_each_dialect_has_its_route_and_key_header():
    where = target(url="http://h/v1", api_key="k")
    built = {api: dialect(None).build(Request(HI), where) for api, dialect in DIALECTS.items()}
    assert {api: (each.url, each.headers) for api, each in built.items()} == {
        "openai": ("http://h/v1/chat/completions", {"Authorization": "Bearer k"}),
        "anthropic": ("http://h/v1/messages", {"anthropic-version": "2023-06-01", "x-api-key": "k"}),
        "ollama": ("http://h/api/chat", {"Authorization": "Bearer k"}),
    }


def test_azure_dated_api_names_the_deployment():
    where = target("azure", url="https://r.openai.azure.com", query="api-version=2024-10-21", api_key="k")
    assert (
        OpenAIDialect(None).build(Request(HI), where).url.endswith("/openai/deployments/m/chat/completions")
    )
    assert key_headers(where.endpoint, "openai") == {"api-key": "k"}


@pytest.mark.parametrize(
    ("url", "api", "from_program", "header"),
    [
        ("https://r.openai.azure.com", "openai", True, "Authorization"),
        ("https://r.services.ai.azure.com/models", "openai", False, "api-key"),
        ("https://r.services.ai.azure.com/anthropic", "anthropic", False, "x-api-key"),
        ("https://r.services.ai.azure.com/anthropic", "anthropic", True, "Authorization"),
        ("https://phi.eastus2.models.ai.azure.com", "openai", False, "Authorization"),
        ("https://api.anthropic.com", "anthropic", True, "x-api-key"),
    ],
)
def test_azure_takes_a_programs_key_as_a_bearer_token(url, api, from_program, header):
    command = KeyCommand(("az",), Path(), {}) if from_program else None
    headers = key_headers(Endpoint("e", url, api_key="k", key_command=command), api)
    assert headers.keys() - {"anthropic-version"} == {header}
    assert headers[header] == ("Bearer k" if header == "Authorization" else "k")


@pytest.mark.parametrize("pasted", ["", "/chat/completions"])
@pytest.mark.parametrize(
    ("query", "added"), [("", "?api-version=2024-05-01-preview"), ("api-version=2025", "")]
)
def test_azure_foundry_gets_its_version_and_its_own_fields(pasted, query, added):
    base = "https://r.services.ai.azure.com/models"
    request = Request(HI, max_tokens=5, schema=SCHEMA)
    built = OpenAIDialect(None).build(request, target("azure", url=base + pasted, query=query))
    assert (built.url, built.body["max_tokens"]) == (f"{base}/chat/completions{added}", 5)
    assert "topic" in built.body["messages"][0]["content"]


def test_mistrals_name_for_the_size_of_a_vector():
    request = Request(HI, purpose="embed", dimensions=8)
    sent = OpenAIDialect(None).build_vectors(request, target("mistral")).body
    assert (sent["output_dimension"], "dimensions" in sent) == (8, False)


@pytest.mark.parametrize(
    ("api", "where", "fields"),
    [
        ("openai", target("openai"), {"top_k": 5}),
        ("openai", target("ollama"), {"repeat_penalty": 1.2}),
        ("anthropic", CLAUDE, {"seed": 1}),
        ("anthropic", CLAUDE, {"temperature": 0, "reasoning_budget": "low"}),
        ("ollama", target("ollama"), {"tool_choice": "required", "tools": TOOLS}),
    ],
)
def test_a_users_setting_is_never_dropped(api, where, fields):
    with pytest.raises(CallError, match=next(iter(fields))) as caught:
        body(api, Request(HI, **fields), where)
    assert caught.value.code == ErrorCode.INVALID_REQUEST


def test_json_falls_one_mode_however_many_calls_were_refused():
    dialect, request = OpenAIDialect(None), Request(HI, schema=SCHEMA)
    second = refuse(dialect, request, target(), "response_format json_schema is not supported", times=64)
    assert second["response_format"] == {"type": "json_object"}
    assert dialect.build(Request(HI, schema=OTHER_SCHEMA), target(model="n")).body["response_format"] == {
        "type": "json_object"
    }
    third = refuse(dialect, request, target(), "'response_format.type' must be 'json_schema' or 'text'")
    assert "response_format" not in third
    assert '"topic"' in third["messages"][0]["content"]
    assert "json_schema" in dialect.build(request, target(url="http://other")).body["response_format"]


@pytest.mark.parametrize(
    ("api", "where", "field", "message"),
    [
        (
            "openai",
            target(),
            "response_format",
            "Invalid schema for response_format 'answer': 'not' is not permitted",
        ),
        ("openai", target(), "response_format", "JSON schema conversion failed: Unsupported pattern syntax"),
        (
            "anthropic",
            CLAUDE,
            "output_config",
            "output_config.format.schema: Circular reference not supported",
        ),
        ("ollama", target(), "format", "invalid JSON schema in format"),
    ],
)
def test_one_refused_schema_leaves_the_others_alone(api, where, field, message):
    dialect, bad, good = DIALECTS[api](None), Request(HI, schema=SCHEMA), Request(HI, schema=OTHER_SCHEMA)
    assert refuse(dialect, bad, where, message).get(field) != body(api, bad, where)[field]
    assert dialect.build(good, where).body == body(api, good, where)


@pytest.mark.parametrize("api", DIALECTS)
@pytest.mark.parametrize(
    "message", ["messages.0: content must not be empty", "unsupported image format", "bad data URL format"]
)
def test_a_complaint_about_one_prompt_teaches_nothing(api, message):
    request = replace(REQUESTS["preset"], schema=SCHEMA, reasoning_budget="low")
    assert refuse(DIALECTS[api](None), request, target(), message) == body(api, request, target())


def test_the_cap_changes_its_name_once():
    message = "Unsupported parameter: 'max_tokens' is not supported. Use 'max_completion_tokens' instead."
    dialect, request = OpenAIDialect(None), Request(HI, max_tokens=5, optional=("max_tokens",))
    sent = refuse(dialect, request, target(), message, times=2)
    assert (sent["max_completion_tokens"], "max_tokens" in sent) == (5, False)
    azure = refuse(
        dialect, request, target("azure", "n"), "Unrecognized request argument: max_completion_tokens"
    )
    assert azure["max_tokens"] == 5


def test_only_a_presets_field_is_left_out():
    dialect, message = OpenAIDialect(None), "Unsupported value: 'temperature' does not support 0.7"
    after = refuse(dialect, REQUESTS["preset"], target(), message)
    assert ("temperature" in after, after["top_p"]) == (False, 0.9)
    assert refuse(dialect, Request(HI, temperature=0.7), target(), message)["temperature"] == 0.7


def test_refused_controls_fall_away():
    dialect, request, where = OpenAIDialect(None), Request(HI, reasoning_budget="low"), target("openai")
    assert "stream_options" not in refuse(dialect, request, where, "Unknown parameter: 'stream_options'")
    reminded = refuse(dialect, request, where, "Unrecognized request argument supplied: reasoning_effort")
    assert "reasoning_effort" not in reminded
    assert reminded["messages"][0] == {"role": "system", "content": "Reason briefly before you answer."}
    [folded] = refuse(dialect, request, where, "System role not supported")["messages"]
    assert folded == {"role": "user", "content": "Reason briefly before you answer.\n\nHi"}


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "object"},
        {**SCHEMA, "additionalProperties": {"type": "integer"}},
        {**SCHEMA, "required": ["topic", "unlisted"]},
        {**SCHEMA, "properties": {"topic": {"type": "object"}}},
        {**SCHEMA, "properties": {"topic": {"oneOf": [{"type": "string"}, {"type": "null"}]}}},
    ],
)
def test_a_schema_outside_the_strict_subsets_is_not_bent_to_fit(schema):
    request = Request(HI, schema=schema)
    assert body("openai", request, target("openai"))["response_format"]["json_schema"] == {
        "name": "answer",
        "schema": schema,
    }
    claude = body("anthropic", request, CLAUDE)
    assert "output_config" not in claude
    assert json.loads(claude["system"].splitlines()[-1]) == schema


def test_optional_keys_stay_optional_and_dropped_bounds_are_told():
    request = Request(
        HI, schema={"type": "object", "properties": {"minimum": {"type": "integer", "minimum": 3}}}
    )
    assert "strict" not in body("openai", request, target("openai"))["response_format"]["json_schema"]
    claude = body("anthropic", request, CLAUDE)
    assert claude["output_config"]["format"]["schema"]["properties"] == {"minimum": {"type": "integer"}}
    assert '"minimum":3' in claude["system"]


def test_no_mode_is_used_that_would_rule_out_the_answer():
    array = Request(HI, schema={"type": "array", "items": {"type": "string"}})
    assert "response_format" not in body("openai", array, target(json_mode="object"))
    with_tools = Request(HI, schema=SCHEMA, tools=TOOLS)
    assert "format" not in body("ollama", with_tools, target("ollama"))
    assert "response_format" not in body("openai", with_tools, target("llama-server"))


def test_extra_body_adds_to_ollamas_options():
    request = Request(HI, seed=1, extra_body={"options": {"min_p": 0.1}})
    assert body("ollama", request, target())["options"] == {"seed": 1, "num_ctx": 8192, "min_p": 0.1}


@pytest.mark.parametrize(
    ("budget", "max_tokens", "sent"),
    [
        (100, None, (1024, 4000)),
        (50_000, None, (3000, 4000)),
        (9000, 1100, (1024, 1100)),
        (9000, 500, (None, 500)),
    ],
)
def test_claudes_thinking_stays_within_its_limits(budget, max_tokens, sent):
    where = replace(CLAUDE, info=ModelInfo("c", max_output=4000))
    built = body("anthropic", Request(HI, reasoning_budget=budget, max_tokens=max_tokens), where)
    assert (built.get("thinking", {}).get("budget_tokens"), built["max_tokens"]) == sent


LONG = "A rule to follow.\n" * 200


@pytest.mark.parametrize(
    ("system", "user", "shared", "marked"),
    [
        (LONG, "Ticket: one", len(LONG) + 8, LONG),
        ("Be kind.", LONG + "Ticket: one", 8 + len(LONG) + 8, LONG),
        (LONG + "Today is Monday", "Hi", len(LONG) + 9, LONG),
        ("Be kind.", "字" * 3000, 8 + 2500, "字" * 2500),
        ("Be kind.", "Ticket: one", 16, None),
    ],
    ids=["system", "in the prompt", "in the system message", "no spaces", "too short"],
)
def test_the_cache_mark_changes_no_text(system, user, shared, marked):
    request = Request((Message("system", system), Message("user", user)), shared_prefix=shared)
    built = body("anthropic", request, CLAUDE)
    parts = [built["system"], built["messages"][0]["content"]]
    blocks = [[{"text": part}] if isinstance(part, str) else part for part in parts]
    assert ["".join(block["text"] for block in part) for part in blocks] == [system, user]
    marks = [block["text"] for part in blocks for block in part if "cache_control" in block]
    assert marks == ([marked] if marked else [])


def test_tool_ids_from_another_server_are_made_unique_for_claude():
    turns = body("anthropic", Request((*TOOL_TURNS, *TOOL_TURNS[1:]), tools=TOOLS), CLAUDE)["messages"]
    calls = [turn["content"][-1]["id"] for turn in turns[1::2]]
    assert calls == [turn["content"][0]["tool_use_id"] for turn in turns[2::2]]
    assert len(set(calls)) == 2
