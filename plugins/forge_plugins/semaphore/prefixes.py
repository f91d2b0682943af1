"""Waiting calls in a tree of the long prefixes that they share.

The tree branches only at whole blocks, so it stays shallow. Short prompts wait at its root.
"""

from collections.abc import Iterator
from heapq import heappop, heappush
from itertools import accumulate
from typing import TYPE_CHECKING

from forge import Message

if TYPE_CHECKING:
    from forge_plugins.semaphore.ticket import Ticket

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
        self._line: list[tuple[int, int, Ticket | Group]] = []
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

    def group_for(self, messages: Messages) -> Group:
        """The narrowest group for a request. It is kept until `forget`."""
        group, text = self, _text(messages)
        while len(text) >= group.depth + BLOCK:
            key = text[group.depth : group.depth + BLOCK]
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

    def add(self, ticket: Ticket) -> None:
        heappush(self._line, (ticket.arrival, ticket.number, ticket))
        group: Group | None = self
        while group is not None:
            group.waiting += 1
            if group.parent is not None and (group._place is None or ticket.arrival < group._place):
                group._stand_at(ticket.arrival)
            group = group.parent

    def first(self) -> Ticket | Group:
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
        length = _common_length(own, text)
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


def _common_length(one: str, other: str) -> int:
    low, high = 0, min(len(one), len(other))
    while low < high:
        middle = (low + high + 1) // 2
        if other.startswith(one[low:middle], low):
            low = middle
        else:
            high = middle - 1
    return low


def _natural_end(common: str, messages: Messages) -> int:
    """The end of a message or line near the end of `common`: later requests are likely to share that much."""
    start = len(common) - _CHANCE
    for end in accumulate(len(message.content) for message in messages):
        if start < end <= len(common):
            return end
    return common.rfind("\n", start) + 1 or len(common)
