"""The order in which one pool's waiting calls go: by arrival, and by the prefixes that they share."""

from asyncio import Future
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from heapq import heappop, heappush
from itertools import accumulate
from math import inf
from typing import TYPE_CHECKING

from msgspec import Struct

from forge import Attempt, Message, Request, Target
from forge.dialects import common_length

if TYPE_CHECKING:
    from forge_plugins.semaphore import Charge
    from forge_plugins.semaphore.limits import ModelLimit


class Waiter(Struct, eq=False):
    """One call's place in a queue, which becomes its slot."""

    request: Request
    targets: Sequence[Target]
    arrival: int
    number: int
    """Counts waits in the order in which they began."""
    due: float
    """When it may be passed over no longer."""
    group: Group
    on_release: Callable[[Waiter, Attempt | None], None]
    waiting: bool = True
    granted: Future[None] | None = None

    limit: ModelLimit | None = None
    """Set while it holds a slot."""
    member: int = 0
    position: int = 0
    """How many calls its model had in flight once it was granted."""
    trial: int = 0
    """The limit finder's trial in which it was granted."""
    episode: int = 0
    """The run of refusals after which it was granted."""
    congestion: int = 0
    """How often the congestion cap had changed when it was granted."""
    is_streaming: bool = False
    charge: Charge | None = None
    returns_to: list[Group] | None = None
    """The member's free caches, while this call occupies one."""

    @property
    def target(self) -> Target:
        return self.targets[self.member]

    @property
    def shared_prefix(self) -> int:
        return self.group.shared_length() if self.group.depth else 0

    def first_token(self, seconds: float) -> None:
        if self.limit is not None:
            self.limit.first_token(self, seconds)

    def release(self, attempt: Attempt | None) -> None:
        if self.returns_to is not None:
            self.returns_to.append(self.group)
            self.returns_to = None
        self.on_release(self, attempt)

    def rank(self, now: float) -> float:
        """Lowest goes first: overdue calls, which rank below 0, and then the rest by arrival."""
        return -1 / self.number if now >= self.due else self.arrival


_REMEMBERED = 64
"""Long prompts kept after they are sent, so that a prefix is also noticed among calls that never queue."""


class Queue:
    """By arrival, except that each member first finishes the prefix that it has in its cache."""

    def __init__(self, members: int) -> None:
        self.root = Group()
        self._caches: list[list[Group]] = [[] for _ in range(members)]
        """For each member, the group that each of its free caches holds, the latest last."""
        self._by_due: deque[Waiter] = deque()
        self._sent: deque[Group] = deque()

    def add(self, waiter: Waiter) -> None:
        waiter.group.add(waiter)
        if waiter.due < inf:
            self._by_due.append(waiter)

    def next_for(self, member: int, now: float) -> Waiter:
        """The queue must not be empty."""
        if self._by_due and now >= self._by_due[0].due:
            return self._by_due[0]
        group = self._followed(member)
        while not group.waiting and group.parent is not None:
            group = group.parent
        item = group.first()
        while isinstance(item, Group):
            item = item.first()
        return item

    def cached(self, waiter: Waiter, member: int) -> int:
        """About how many of the request's characters the member saw in its last call."""
        seen = set(self._followed(member).upward())
        return next((group.depth for group in waiter.group.upward() if group in seen), 0)

    def take(self, waiter: Waiter, member: int) -> None:
        self._remove(waiter)
        group, caches, info = waiter.group, self._caches[member], waiter.target.info
        before = caches.pop() if caches else self.root
        if info is not None and info.slots:
            # Each slot has its own cache, so calls sent together would each work through the prefix.
            waiter.returns_to = caches
        else:
            caches.append(group)
        if group is not before:
            for each in before.upward():
                each.followers -= 1
            for each in group.upward():
                each.followers += 1
        if group.depth:
            self._sent.append(group)
            if len(self._sent) > _REMEMBERED:
                self._sent.popleft().forget()

    def cancel(self, waiter: Waiter) -> None:
        self._remove(waiter)
        waiter.group.forget()

    def _followed(self, member: int) -> Group:
        caches = self._caches[member]
        return caches[-1] if caches else self.root

    def _remove(self, waiter: Waiter) -> None:
        waiter.waiting = False
        group: Group | None = waiter.group
        while group is not None:
            group.waiting -= 1
            group = group.parent
        while self._by_due and not self._by_due[0].waiting:
            self._by_due.popleft()


# Waiting calls in a tree of the long prefixes that they share.
#
# The tree branches only at whole blocks, so it stays shallow. Short prompts wait at its root.

BLOCK = 512
"""Characters. A shorter prefix saves a server too little to be worth a change of order."""
_CHANCE = 128
"""Up to this many shared characters may be luck, such as two questions that open alike."""

Messages = tuple[Message, ...]


class Group:
    """The calls whose requests agree on their first `depth` characters."""

    def __init__(self, parent: Group | None = None, key: str = "", sample: Messages = (), length: int = 0):
        self.parent = parent
        self.depth = length - length % BLOCK
        self.waiting = 0
        self.followers = 0
        """Caches in the pool whose last call was in this group."""
        self._users = 0
        """Calls that wait or were lately sent. At none, the group is dropped."""
        self._key = key
        self._children: dict[str, Group] = {}
        self._line: list[tuple[int, int, Waiter | Group]] = []
        """A heap of calls and subgroups by arrival. Dead entries are dropped as they surface."""
        self._place: int | None = None
        """The arrival under which this group stands in its parent's line."""
        self._sample = sample
        self._common = ""
        """What all its requests start with. Empty until there are two, to spare a copy of each prompt."""
        self._mark = 0

    def upward(self) -> Iterator[Group]:
        """This group and those around it, less the root."""
        group = self
        while group.parent is not None:
            yield group
            group = group.parent

    def shared_length(self) -> int:
        """The same across a group, since a provider's cache is hit only at the same mark."""
        length = 0
        for group in self.upward():
            if group._mark > length - _CHANCE:
                length = group._mark
        return length

    def group_for(self, request: Request) -> Group:
        """The narrowest group for a request. It is kept until `forget`."""
        group, text = self, _text(messages := request.messages)
        while len(text) >= group.depth + BLOCK:
            key = text[group.depth : group.depth + BLOCK]
            if request.tools and group is self:
                key += repr(request.tools)  # They come before the messages in what a server caches.
            if (child := group._children.get(key)) is None:
                child = group._children[key] = Group(group, key, messages, len(text))
            elif not (child._common and text.startswith(child._common)):
                child = child._widened_for(text)
            group = child
            group._users += 1
        return group

    def forget(self) -> None:
        group = self
        while group.parent is not None:
            group._users -= 1
            if not group._users:
                del group.parent._children[group._key]
            group = group.parent

    def add(self, waiter: Waiter) -> None:
        heappush(self._line, (waiter.arrival, waiter.number, waiter))
        group: Group | None = self
        while group is not None:
            group.waiting += 1
            if group.parent is not None and (group._place is None or waiter.arrival < group._place):
                group._stand_at(waiter.arrival)
            group = group.parent

    def first(self) -> Waiter | Group:
        """The earliest in line. A subgroup that a cache follows is left to it while there is other work."""
        line = self._line
        followed = []
        while line:
            arrival, _, item = line[0]
            if not isinstance(item, Group):
                if item.waiting:
                    break
            elif item.parent is self and item._place == arrival:
                if not item.waiting:
                    item._place = None
                elif item.followers:
                    followed.append(line[0])
                else:
                    break
            heappop(line)
        item = (line or followed)[0][2]
        for entry in followed:
            heappush(line, entry)
        return item

    def _stand_at(self, arrival: int) -> None:
        assert self.parent is not None
        self._place = arrival
        heappush(self.parent._line, (arrival, -id(self), self))

    def _widened_for(self, text: str) -> Group:
        """This group, or a new one around it, that `text` also fits."""
        own = self._common or _text(self._sample)
        length = common_length(own, text)
        group = self if length >= self.depth else self._enclose(own, length)
        group._common = own[:length]
        group._mark = _natural_end(group._common, self._sample)
        return group

    def _enclose(self, own: str, length: int) -> Group:
        assert self.parent is not None
        outer = self.parent._children[self._key] = Group(self.parent, self._key, self._sample, length)
        outer._users, outer.waiting, outer.followers = self._users, self.waiting, self.followers
        self.parent, self._key = outer, own[outer.depth : outer.depth + BLOCK]
        outer._children[self._key] = self
        if self._place is not None:
            outer._stand_at(self._place)
            self._stand_at(self._place)
        return outer


def _text(messages: Messages) -> str:
    return "".join([message.content for message in messages])


def _natural_end(common: str, messages: Messages) -> int:
    """The end of a message or line near the end of `common`: later requests are likely to share that much."""
    start = len(common) - _CHANCE
    for end in accumulate(len(message.content) for message in messages):
        if start < end <= len(common):
            return end
    return common.rfind("\n", start) + 1 or len(common)
