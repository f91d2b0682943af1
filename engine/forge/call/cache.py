"""Which stored reply, if any, answers a call.

The replies to one request, from one model on one server, are a pool. At temperature 0 it needs one
reply. Otherwise each occurrence of the request in a run needs its own, and a call takes:

1. the reply that its lineage had, so that a rerun gives the same bytes;
2. else one that no call of this job is sure to come for, so that names and positions cost nothing;
3. and only then buys one.

A claim records who took a reply. Its `owner` is the step and row, and its `basis` is all that made the
owner ask. If the job still has that basis, the owner is sure to come.
"""

import logging
import zlib
from array import array
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable
from functools import lru_cache
from mmap import mmap
from typing import Protocol
from urllib.parse import urlsplit

from msgspec import MsgspecError, Struct, json

from forge.call.routing import ResolvedRoute
from forge.core.calls import Lineage, basis_of
from forge.core.chat import Message, Reply
from forge.core.servers import Target
from forge.core.settings import Endpoint
from forge.core.text import scrubbed
from forge.core.values import digest
from forge.store.replies import TOOL, Claim, RunKind, Store, StoredReply

log = logging.getLogger("forge")

Weights = Callable[[Endpoint, str], Awaitable[str | None]]

_SMALL_POOL = 8
_PAGE = 1024
_SLOTS = 2**22


class Lookup(Struct, gc=False):
    """One call's dealings with the cache."""

    key: bytes
    """The request's digest."""
    own_key: Callable[[], bytes]
    """A digest of the request with its lineage, which is what version 1 stored a reply under."""
    lineage: Lineage | None
    """None if equal requests share one reply."""
    route: ResolvedRoute | None
    """None for a tool's result."""
    name: bytes = b""
    """The lineage's digest."""
    outdated: StoredReply | None = None
    """Its own reply, which a new one is to replace."""
    has_revision: bool = False
    """For a step's result: the user vouches that it has not changed."""

    def __post_init__(self) -> None:
        if self.lineage is not None and not self.name:
            self.name = digest(self.lineage.path)[:12]

    def claim(self) -> Claim:
        if (lineage := self.lineage) is None:
            return Claim(self.key, b"")
        owner = digest(lineage.owner)[:8] if lineage.branch else self.name[:8]
        return Claim(
            self.key, self.name, owner, basis_of(owner, lineage.inputs, lineage.sample), lineage.position
        )


class Owners(Protocol):
    """Who will ask in this job."""

    @property
    def phase(self) -> int:
        """More owners are known each time it grows."""

    def has(self, mark: bytes) -> bool:
        """`mark` is an owner or a basis."""

    def may_come_later(self, owner: bytes, basis: bytes, position: int) -> bool:
        """The claim is a later phase's, whose rows are not known yet, and its step is unchanged."""


class Replies(Protocol):
    """What a caller needs of the cache, which is in another process for a Ray worker."""

    @property
    def run(self) -> int:
        """This run's id in the store, or 0 for a replay."""

    async def find(self, lookup: Lookup, *, fresh: bool) -> StoredReply | None: ...

    def keep(
        self, lookup: Lookup, content: bytes, by: Target | None = None, weights: str | None = None
    ) -> None: ...

    def forget(self, lookup: Lookup) -> None: ...

    def had_own_fault(self, lookup: Lookup) -> bool: ...

    def note_own_fault(self, lookup: Lookup) -> None: ...


class _Unclaimed(Struct, order=True, gc=False):
    has_owner: bool
    """Its step and row are still in the job, but were edited, so they may or may not come for it."""
    position: int
    id: int


class ReplyCache:
    def __init__(
        self,
        store: Store,
        kind: RunKind,
        weights: Weights | None = None,
        owners: Owners | None = None,
        on_use: Callable[[StoredReply], object] | None = None,
    ) -> None:
        """Without `weights`, no server is asked about its own."""
        self.store = store
        self._kind = kind
        self._weights = weights
        self._owners = owners
        self._on_use = on_use
        unfinished = store.unfinished_runs(kind.job)
        self._resumed = {run for run, other in unfinished.items() if other == kind}
        self._oldest_trusted = min((run for run, other in unfinished.items() if other.fresh), default=0)
        if self._oldest_trusted:
            log.info("Carrying on the --fresh run that stopped: replies from before it are asked again.")
        self._has_version_1 = store.has_version_1_replies()
        self._has_earlier = store.has_replies()
        self._may_have_kept = mmap(-1, _SLOTS)  # Unlike a bytearray, it costs only the pages that are used.
        """Spares a first run nearly all of its look-ups, which could find only what it has just kept."""
        self._takers = defaultdict[int, array[int]](lambda: array("I", bytes(4 * _PAGE)))
        """For each reply's id, a few bits of the lineage that took it in this run."""
        self._pools: dict[tuple[bytes, ResolvedRoute | None, int], deque[_Unclaimed]] = {}
        self._sources: dict[tuple[object, ...], bool | None] = {}
        """What `_is_same_model` gave for each set of arguments."""
        self._warned: set[tuple[str, str | None]] = set()

    @property
    def run(self) -> int:
        return self.store.run

    async def find(self, lookup: Lookup, *, fresh: bool) -> StoredReply | None:
        """With `fresh`, only a reply from this run will do."""
        store = self.store
        if not (self._has_earlier or self._may_have_kept[_slot(lookup.key)]):
            return None
        for basis, stored in store.claimed(lookup.key, lookup.name):
            if stored.run == store.run:
                if _is_for(stored, lookup.route):
                    return stored
            elif not self._is_free(stored.id, lookup):
                store.drop_claim(lookup.key, lookup.name, stored)
            elif (is_usable := await self._is_usable(stored, lookup)) and not fresh:
                if self._take(stored, lookup):
                    if lookup.lineage is not None and (claim := lookup.claim()).basis != basis:
                        store.put(claim, stored)
                    return stored
            elif is_usable is not None:
                lookup.outdated = lookup.outdated or stored
        if lookup.lineage is None or not self._has_earlier:
            return None
        if self._has_version_1 and (old := await self._from_version_1(lookup, fresh=fresh)):
            return old
        return None if fresh or lookup.outdated else await self._adopt(lookup, lookup.lineage.position)

    def keep(
        self, lookup: Lookup, content: bytes, by: Target | None = None, weights: str | None = None
    ) -> None:
        """`by` is who answered; nobody, for a tool's result."""
        store, old, source = self.store, lookup.outdated, _source_of(lookup.route, by, weights)
        self.forget(lookup)
        if not self._has_earlier:
            self._may_have_kept[_slot(lookup.key)] = True
        is_shared = old is not None and store.is_shared(old)
        store.put(lookup.claim(), StoredReply(*source, store.run, content, zlib.crc32(content), is_shared))

    def forget(self, lookup: Lookup) -> None:
        """Drop the reply that a call was asked again for, so that it cannot come back among the new ones."""
        if lookup.outdated is not None and self._is_free(lookup.outdated.id, lookup):
            self.store.drop_reply(lookup.key, lookup.name, lookup.outdated)
        lookup.outdated = None

    def had_own_fault(self, lookup: Lookup) -> bool:
        return self.store.had_own_fault(lookup.own_key())

    def note_own_fault(self, lookup: Lookup) -> None:
        self.store.note_own_fault(lookup.own_key())

    async def _from_version_1(self, lookup: Lookup, *, fresh: bool) -> StoredReply | None:
        """Moves the call's replies from their old key to its claim."""
        for _, stored in self.store.claimed(old_key := lookup.own_key(), b""):
            if (is_usable := await self._is_usable(stored, lookup)) is not None:
                self.store.drop_claim(old_key, b"", stored)
                self.store.put(lookup.claim(), stored)
                if is_usable and not fresh and self._take(stored, lookup):
                    return stored
                lookup.outdated = lookup.outdated or stored
        return None

    async def _adopt(self, lookup: Lookup, position: int) -> StoredReply | None:
        """Claims a reply that another lineage had, and that no call of this job is sure to come for."""
        pool = self._unclaimed(lookup)
        while pool:
            # In order, so that renaming moves no answer. An owner yet to come is the last to lose one.
            each = pool.pop() if pool[0].has_owner and pool[0].position > position else pool.popleft()
            stored = self.store.reply(each.id) if self._is_free(each.id, lookup) else None
            if stored is None or stored.run == self.store.run:
                continue
            if await self._is_usable(stored, lookup) and self._take(stored, lookup):
                self.store.put(lookup.claim(), stored)
                return stored
        return None

    def _unclaimed(self, lookup: Lookup) -> deque[_Unclaimed]:
        owners = self._owners
        name = lookup.key, lookup.route, owners.phase if owners else 0
        if (pool := self._pools.get(name)) is not None:
            return pool
        claims = self.store.claims_on(lookup.key)
        open_claims = [
            claim for claim in claims if claim[1] != self.store.run and self._is_free(claim[0], lookup)
        ]
        awaited = {
            reply_id
            for reply_id, _, owner, basis, position in open_claims
            if owners and (owners.has(basis) or owners.may_come_later(owner, basis, position))
        }
        found: dict[int, _Unclaimed] = {}
        for reply_id, _, owner, _, position in open_claims:
            if reply_id not in awaited:
                each = _Unclaimed(owners is not None and owners.has(owner), position, reply_id)
                found[reply_id] = max(each, found.get(reply_id, each))
        pool = deque(sorted(found.values()))
        if len(claims) > _SMALL_POOL:
            self._pools[name] = pool
        return pool

    def _is_free(self, reply_id: int, lookup: Lookup) -> bool:
        """No other lineage has taken it in this run."""
        taker = self._takers[reply_id // _PAGE][reply_id % _PAGE]
        return not taker or taker == _short(lookup.name)

    def _take(self, stored: StoredReply, lookup: Lookup) -> bool:
        """False if another call took it while this one waited for a server's listing."""
        if not self._is_free(stored.id, lookup):
            return False
        self._takers[stored.id // _PAGE][stored.id % _PAGE] = _short(lookup.name)
        self.store.note_use(stored)
        if self._on_use is not None:
            self._on_use(stored)
        return True

    async def _is_usable(self, stored: StoredReply, lookup: Lookup) -> bool | None:
        """False for a reply that is to be replaced; None for another model's or server's, which stays."""
        if not _is_for(stored, route := lookup.route):
            return None
        if zlib.crc32(stored.reply) != stored.checksum or (
            stored.server is None and not self._upgrade(stored, route)
        ):
            log.warning("A stored reply is damaged, so it is asked again.")
            return False
        is_same_model: bool | None = lookup.has_revision
        if route is not None:
            source = route, stored.model, stored.server, stored.weights, b'"fallback_from":' in stored.reply
            if source not in self._sources:
                self._sources[source] = await self._is_same_model(*source)
            if (is_same_model := self._sources[source]) is False:
                return None
        if self._kind.fresh:
            return stored.run in self._resumed
        # A search for drift trusts only a model that cannot have drifted, and its own unfinished work.
        may_hide_drift = self._kind.baseline and not is_same_model and stored.run not in self._resumed
        return stored.run >= self._oldest_trusted and not may_hide_drift

    def _upgrade(self, stored: StoredReply, route: ResolvedRoute | None) -> bool:
        """Version 1 kept only the endpoint's id, taken to mean what it does now. False if damaged."""
        try:
            decoded = json.decode(stored.reply, type=Reply if route else Message)
        except MsgspecError, ValueError:
            return False
        stored.server = ""
        if route is not None and isinstance(decoded, Reply):
            endpoints = route.endpoints_of(stored.model, with_spares=decoded.fallback_from is not None)
            endpoint = next((each for each in endpoints if each.id == decoded.endpoint), endpoints[0])
            stored.server = _server_of(endpoint, route.settings.secrets)
        self.store.note_server(stored)
        return True

    async def _is_same_model(
        self, route: ResolvedRoute, model: str, server: str | None, weights: str | None, fell_back: bool
    ) -> bool | None:
        """True if weights or a revision show it; None if only the server's address is the same."""
        endpoints = route.endpoints_of(model, with_spares=fell_back)
        same = [each for each in endpoints if _server_of(each, route.settings.secrets) == server]
        if weights is not None:
            if self._weights is None:
                return True
            if known := {await self._weights(each, model) for each in same or endpoints} - {None}:
                return weights in known
        if route.settings.model(model).revision is not None:
            return True
        if same:
            return None
        if (model, server) in self._warned:
            return False  # Many calls waited for the same listing.
        self._warned.add((model, server))
        log.warning(
            "Replies of %s that are stored from %s are asked again: nothing shows that %s has the same model."
            " Replies that are stored under a models.%s.revision follow it from server to server.",
            *(model, server, " or ".join(each.host for each in endpoints), model),
        )
        return False


class MemoryReplies:
    """For a single answer, which has no store. Its equal calls still share a reply."""

    run = 1

    def __init__(self) -> None:
        self._kept = defaultdict[tuple[bytes, bytes], list[StoredReply]](list)

    async def find(self, lookup: Lookup, *, fresh: bool) -> StoredReply | None:
        kept = reversed(self._kept.get((lookup.key, lookup.name), ()))
        return next((each for each in kept if _is_for(each, lookup.route)), None)

    def keep(
        self, lookup: Lookup, content: bytes, by: Target | None = None, weights: str | None = None
    ) -> None:
        stored = StoredReply(*_source_of(lookup.route, by, weights), self.run, content, 0)
        self._kept[lookup.key, lookup.name].append(stored)

    def forget(self, lookup: Lookup) -> None:
        pass

    def had_own_fault(self, lookup: Lookup) -> bool:
        return False

    def note_own_fault(self, lookup: Lookup) -> None:
        pass


def _source_of(
    route: ResolvedRoute | None, by: Target | None, weights: str | None
) -> tuple[str, str, str, str | None, str]:
    """The first fields of a StoredReply."""
    if by is None or route is None:
        return TOOL, TOOL, "", None, ""
    server = _server_of(by.endpoint, route.settings.secrets)
    return by.model, route.first_model, route.revisions[by.model], weights, server


@lru_cache(256)
def _server_of(endpoint: Endpoint, secrets: tuple[str, ...]) -> str:
    """Its address, less what does not change who answers. Weights tell embedded models apart."""
    if endpoint.runtime is not None:
        return "the embedded server"
    url = urlsplit(endpoint.root)
    host = "localhost" if url.hostname in ("127.0.0.1", "::1", "0.0.0.0") else url.hostname
    return scrubbed(f"{host}{f':{url.port}' if url.port else ''}{url.path}", secrets)


def _is_for(stored: StoredReply, route: ResolvedRoute | None) -> bool:
    """A fallback's reply answers only the chain that fell back to it."""
    if route is None:
        return stored.model == TOOL
    is_asked = route.first_model == stored.model or route.first_model == stored.asked
    return is_asked and route.revisions.get(stored.model) == stored.revision


def _slot(key: bytes) -> int:
    return hash(key) % _SLOTS


def _short(name: bytes) -> int:
    return int.from_bytes(name[:4]) | 1
