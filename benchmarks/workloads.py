"""One job for each feature, for features.py to time."""

import json
import random
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from replies import MODEL

ASK = {"prompt": "Summarise: {{ text }}"}
TICKET = {
    "topic": "delivery",
    "urgent": True,
    "score": 0.8,
    "items": [{"name": f"part {n}", "count": n} for n in range(4)],
}
ITEM = {"name": {"type": "string"}, "count": {"type": "integer", "minimum": 0}}
TICKET_SCHEMA = {
    "type": "object",
    "properties": {
        "topic": {"enum": ["billing", "delivery", "other"]},
        "urgent": {"type": "boolean"},
        "score": {"type": "number", "minimum": 0, "maximum": 1},
        "items": {"type": "array", "items": {"type": "object", "properties": ITEM, "required": list(ITEM)}},
    },
    "required": list(TICKET),
    "additionalProperties": False,
}
SCORES = {
    name: score | {"by": ["id[-1]"]}
    for name, score in {
        "length": {"value": "(answer ~ text) | length", "aggregate": "median"},
        "polite": {"value": "'please' in text"},
        "first": {"predicted": "text.split()[0]", "expected": "text.split()[1]", "aggregate": "macro_f1"},
    }.items()
}
_WORDS = "order parcel refund late broken card account please Tuesday Müller 订单 again never arrived".split()  # noqa: SIM905


@dataclass(frozen=True)
class Workload:
    title: str
    pipeline: dict[str, Any] = field(default_factory=lambda: {"steps": {"answer": ASK}})
    calls_per_row: int = 1
    """Chat and app calls. The floor makes as many, but at least one a row."""
    rows: int = 5000
    words: int = 20
    """In each row's text."""
    server_args: tuple[str, ...] = ()
    endpoint: dict[str, Any] = field(default_factory=dict)
    format: str = "jsonl"
    """Of the input, and of the output where forge writes it."""
    as_task: bool = False
    """The gateway runs it too."""

    def row(self, number: int) -> dict[str, str]:
        return {"id": str(number), "text": " ".join(random.Random(number).choices(_WORDS, k=self.words))}


def _steps(**steps: dict[str, Any]) -> dict[str, Any]:
    return {"steps": steps}


def _retrieving(**keys: str) -> dict[str, Any]:
    """The input is its own corpus."""
    return _steps(found={"uses": "retrieve", "with": {"from": "rows.jsonl", "query": "{{ text }}"}, **keys})


WORKLOADS = [
    Workload("One step", as_task=True),
    Workload(
        "Five-step graph with checks",
        _steps(
            a=ASK,
            b={"prompt": "Shorten: {{ a }}"},
            c={"prompt": "Translate: {{ a }}"},
            d={"prompt": "Compare {{ b }} with {{ c }}", "when": "b | length > 0"},
            e={"prompt": "Judge {{ d }} against {{ text }}"},
        )
        | {"checks": {"short": "e | length < 999", "same": "b == c"}},
        calls_per_row=5,
        rows=1000,
    ),
    Workload(
        "Nested schema",
        _steps(answer=ASK | {"schema": TICKET_SCHEMA}),
        server_args=("--json", json.dumps(TICKET)),
        as_task=True,
    ),
    Workload(
        "for_each over 20 items",
        _steps(answer={"for_each": "text.split()", "prompt": "Define {{ item }}"}),
        calls_per_row=20,
        rows=250,
    ),
    Workload(
        "Matrix of 10",
        _steps(answer={"prompt": "In style {{ style }}: {{ text }}"})
        | {"matrix": {"style": list(range(10))}},
        calls_per_row=10,
        rows=500,
    ),
    Workload(
        "100 KB prompts near the window",
        _steps(answer=ASK) | {"models": {"stub": {"context_window": 32_768}}},
        rows=500,
        words=15_000,
    ),
    Workload("4,000-token streams", rows=200, server_args=("--tokens", "4000")),
    Workload("Anthropic dialect", endpoint={"api": "anthropic"}),
    Workload("Ollama dialect", endpoint={"api": "ollama"}),
    Workload("Responses dialect", endpoint={"api": "responses"}),
    Workload("Three scores with slices", _steps(answer=ASK) | {"scores": SCORES}),
    Workload(
        "Judge",
        _steps(
            grade={
                "uses": "judge",
                "model": MODEL,
                "with": {"rubric": "It is polite.", "answer": "{{ text }}"},
            }
        ),
        server_args=("--json", json.dumps({"reason": "It asks, and it says please.", "verdict": "yes"})),
        as_task=True,
    ),
    Workload(
        "HTTP app",
        _steps(
            answer={"uses": "http", "with": {"endpoint": "a", "path": "/app", "json": {"q": "{{ text }}"}}}
        ),
        endpoint={"api": "http", "model": None},
        as_task=True,
    ),
    Workload(
        "Three phases",
        _steps(words={"value": "text.split()[:4]"})
        | {
            "then": [
                {
                    "input": {"explode": {"word": "words"}},
                    **_steps(meaning={"prompt": "Define {{ word }} in {{ id }}"}),
                },
                {
                    "input": {"group_by": "id"},
                    **_steps(answer={"prompt": "Sum up {{ rows | map(attribute='meaning') | list }}"}),
                },
            ]
        },
        calls_per_row=5,
        rows=1000,
    ),
    Workload(
        "reduce over 200 items",
        _steps(answer={"reduce": "text.split()", "prompt": "Sum up: {{ items }}"})
        | {"models": {MODEL: {"context_window": 32_768}}},
        rows=2500,
        words=200,
        as_task=True,
    ),
    Workload("embed", _steps(vector={"embed": "{{ text }}", "model": MODEL}), calls_per_row=0, as_task=True),
    Workload("retrieve by words", _retrieving(), calls_per_row=0, rows=1000),
    Workload("retrieve by vectors", _retrieving(model=MODEL), calls_per_row=0, rows=2500),
    Workload(
        "MCP tool",
        _steps(answer=ASK | {"tools": ["shop.stock"]})
        | {"checks": {"used": {"that": "_forge.steps.answer.tool_calls[0].result == '12'", "min_rate": 1}}}
        | {"mcp": {"shop": {"command": [sys.executable, str(Path(__file__).with_name("mcp_server.py"))]}}},
        calls_per_row=2,
        rows=1000,
        server_args=("--tool", "shop_stock"),
        as_task=True,
    ),
    *(Workload(f"{name} files", format=name.lower()) for name in ("CSV", "JSON", "YAML", "xlsx", "Parquet")),
]
