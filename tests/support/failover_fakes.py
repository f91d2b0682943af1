"""Chains of failing servers, for the tests of failover."""

import asyncio
import json
import time
from collections import Counter

from forge import Message, Request
from forge.testing import Answer, Failure, Raw

HELLO = Request((Message("user", "hi"),))
PAGE = Raw("<html><title>Tunnel offline</title></html>", content_type="text/html")


SHORT_WAITS = {"first_backoff": 0.01, "first_rest": 0.02, "longest_rest": 0.1}


def chain(*servers, rows=1, max_outage=20, **keys):
    """A pipeline over `servers`, by priority, whose prompts are the numbers from 0."""
    endpoints = {
        id: {"url": server.url, "model": "fake", "priority": rank, **keys}
        for rank, (id, server) in enumerate(zip(("primary", "backup"), servers, strict=False))
    }
    steps = {"say": {"prompt": "{{ n }}"}}
    rows = [{"n": n} for n in range(rows)]
    return json.dumps({"endpoints": endpoints, "input": rows, "steps": steps, "max_outage": max_outage})


def statuses(result):
    return Counter(row["_forge"]["status"] for row in result.rows)


def error_of(result):
    return result.rows[0]["_forge"]["error"]


def endpoints_of(result):
    return [row["_forge"]["steps"]["say"]["endpoint"] for row in result.rows]


def fails_on(poisoned, status=500):
    return lambda call: Failure(status) if int(call.prompt) in poisoned else call.prompt


def down_for(seconds, failure, after=0, delay=0):
    """Serves `after` calls, fails for `seconds`, then serves again."""
    began = []

    def script(call):
        if call.number <= after:
            return Answer("ok", delay=delay)
        began.append(time.monotonic())
        return failure if began[-1] < began[0] + seconds else "ok"

    return script


async def until(condition):
    while not condition():
        await asyncio.sleep(0.005)
