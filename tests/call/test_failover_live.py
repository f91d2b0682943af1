"""Relayed calls and the health probe when servers fail. Waits are scaled down about fifty times."""

import asyncio
import json
import logging

import pytest
from call_scopes import calls_of
from failover_fakes import (
    HELLO,
    PAGE,
    SHORT_WAITS,
    chain,
    until,
)
from msgspec.structs import replace

from forge import CallError, Route, TextDelta
from forge.testing import Answer, Cut, Failure, Raw, Stall, StreamError


@pytest.fixture(autouse=True)
def short_waits(timings):
    timings(**SHORT_WAITS)


@pytest.fixture
def governed(pipeline):
    """Run `scenario(scope)` on the settings of a pipeline."""

    def governed(text, scenario):
        async def main():
            async with calls_of(pipeline(text)) as scope, asyncio.timeout(30):
                return await scenario(scope)

        return asyncio.run(main())

    return governed


def test_a_server_with_no_listing_is_waited_for_too(governed, fake_server):
    server = fake_server("ok", listing=False)

    async def scenario(scope):
        await scope.live(HELLO, Route())
        server.stop()
        with pytest.raises(CallError):
            await scope.live(HELLO, Route())
        return scope.resolve(Route()).pools[0][0].breaker.in_outage

    assert governed(chain(server), scenario)


def hearing(heard):
    async def listener(events):
        heard.extend(event.text for event in events if isinstance(event, TextDelta))

    return lambda target: listener


def test_a_relay_fails_over_only_until_content_is_out(governed, fake_server):
    primary, backup = fake_server(StreamError()), fake_server("Hello world")
    text, whole, cut = chain(primary, backup), [], []
    governed(text, lambda scope: scope.live(HELLO, Route(), hearing(whole)))
    # A new scope, as the first one's breaker now keeps calls from the primary.
    primary.script = Raw(['data: {"choices":[{"delta":{"content":"Hello wo"}}]}\n\n'])
    with pytest.raises(CallError, match="STREAM_CLOSED"):
        governed(text, lambda scope: scope.live(HELLO, Route(), hearing(cut)))
    assert ("".join(whole), "".join(cut), len(backup.calls)) == ("Hello world", "Hello wo", 1)


def test_relays_that_break_midway_open_the_breaker(governed, fake_server, timings):
    timings(first_rest=20)

    async def scenario(scope):
        for _ in range(3):
            with pytest.raises(CallError):
                await scope.live(HELLO, Route(), hearing([]))
        return await scope.live(HELLO, Route(), hearing([]))

    assert governed(chain(fake_server(Cut("He", clean=True)), fake_server()), scenario).endpoint == "backup"


@pytest.mark.parametrize("how", ["cancelled", "reset"])
def test_a_client_that_leaves_frees_the_slot_and_closes_the_call(governed, fake_server, how):
    server = fake_server([Stall(), "next"])

    async def scenario(scope):
        async def leave(events):
            if how == "reset":
                raise ConnectionResetError
            relay.cancel()

        relay = asyncio.create_task(scope.live(HELLO, Route(), lambda target: leave))
        await asyncio.wait([relay])
        assert relay.cancelled() if how == "cancelled" else relay.exception().code == "ABORTED"
        await until(lambda: server.calls[0].disconnected)
        return await scope.live(HELLO, Route())

    assert governed(chain(server, max_concurrent=1), scenario).text == "next"


def test_a_settings_swap_keeps_the_limiters(governed, fake_server):
    server = fake_server(Answer("ok", delay=0.03))

    async def scenario(scope):
        early = asyncio.gather(*(scope.live(HELLO, Route()) for _ in range(4)))
        await until(lambda: server.calls)
        changed = replace(scope.settings.endpoints[0], headers=(("x-new", "1"),))
        scope.service.swap(replace(scope.settings, endpoints=(changed,)))
        await asyncio.gather(early, *(scope.live(HELLO, Route()) for _ in range(4)))

    governed(chain(server, max_concurrent=2), scenario)
    assert server.peak_in_flight == 2
    assert sum("x-new" in call.headers for call in server.calls) == 4


@pytest.fixture
def probed(timings, caplog):
    """Frequent health probes, and rests too long to end by themselves. Gives the log."""
    timings(between_health_probes=0.02, first_rest=60)
    caplog.set_level(logging.INFO, "forge")
    return caplog


@pytest.mark.parametrize("listing", [Failure(503), PAGE], ids=["503", "html"])
def test_the_health_probe_logs_changes_and_feeds_the_breaker(governed, fake_server, probed, listing):
    primary = fake_server()

    async def scenario(scope):
        replies = [await scope.live(HELLO, Route())]
        primary.routes = {"GET /v1/models": listing}
        await until(lambda: scope.service.status(scope.settings.endpoints[0]).failed_probe)
        replies.append(await scope.live(HELLO, Route()))
        await asyncio.sleep(0.1)
        primary.routes = {}
        await until(lambda: not scope.service.status(scope.settings.endpoints[0]).failed_probe)
        replies.append(await scope.live(HELLO, Route()))
        return [reply.endpoint for reply in replies]

    assert governed(chain(primary, fake_server()), scenario) == ["primary", "backup", "primary"]
    assert (probed.text.count("is unhealthy"), probed.text.count("is healthy again")) == (1, 1)


FAULTY_DISCOVERY = """
import asyncio, forge

class Faulty:
    def __init__(self, context):
        self.usual, self.faults = context.builtin(), []
        self.forget = self.usual.forget

    async def discover(self, endpoint):
        if self.faults:
            raise self.faults.pop()
        return await self.usual.discover(endpoint)

@forge.hookimpl
def forge_discovery():
    return {"faulty": Faulty}
"""


def test_the_health_probe_outlives_a_discovery_plugins_faults(governed, fake_server, probed, write):
    write("hooks.py", FAULTY_DISCOVERY)
    server = fake_server()

    async def scenario(scope):
        service, [endpoint] = scope.service, scope.settings.endpoints
        await scope.live(HELLO, Route())
        service.stages.discovery.faults = [SystemExit(), asyncio.CancelledError(), KeyError("oops")]
        await until(lambda: not service.stages.discovery.faults)
        assert service.status(endpoint).models["fake"].state == "closed"
        server.stop()
        await until(lambda: service.status(endpoint).failed_probe)

    plugged = {"plugins": ["hooks.py"], "stages": {"discovery": "faulty"}}
    governed(json.dumps(json.loads(chain(server)) | plugged), scenario)
    assert probed.text.count("failed in discover: KeyError('oops')") == 1


def test_a_web_page_in_place_of_a_listing_is_no_proof_of_health(governed, fake_server, probed):
    server = fake_server(listing=False)

    async def scenario(scope):
        await scope.live(HELLO, Route())
        server.routes = {"GET /v1/models": Failure(503)}
        await until(lambda: scope.service.status(scope.settings.endpoints[0]).failed_probe)
        server.routes, server.requests[:] = {"GET /v1/models": PAGE}, []
        await until(lambda: server.requests.count(("GET", "/v1/models")) >= 3)

    governed(chain(server), scenario)
    assert "healthy again" not in probed.text
