"""One call's place in a queue, which becomes its slot."""

from asyncio import Future
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from msgspec import Struct

from forge import Attempt, Request, Target

if TYPE_CHECKING:
    from forge_plugins.semaphore.lane import Lane
    from forge_plugins.semaphore.prefixes import Group
    from forge_plugins.semaphore.rates import Charge


class Ticket(Struct, eq=False):
    request: Request
    targets: Sequence[Target]
    arrival: int
    number: int
    """Counts waits in the order in which they began."""
    due: float
    """When it may be passed over no longer."""
    group: Group
    on_release: Callable[[Ticket, Attempt | None], None]
    waiting: bool = True
    granted: Future[None] | None = None

    lane: Lane | None = None
    """Set while it holds a slot."""
    member: int = 0
    position: int = 0
    """How many calls its lane had in flight once it was granted."""
    trial: int = 0
    """The limit finder's trial in which it was granted."""
    episode: int = 0
    """The run of refusals after which it was granted."""
    congestion: int = 0
    """How often the congestion cap had changed when it was granted."""
    charge: Charge | None = None
    returns_to: list[Group] | None = None
    """The member's free caches, while this call occupies one."""

    @property
    def target(self) -> Target:
        return self.targets[self.member]

    @property
    def shared_prefix(self) -> int:
        return self.group.shared_length() if self.group.depth else 0

    def release(self, attempt: Attempt | None) -> None:
        if self.returns_to is not None:
            self.returns_to.append(self.group)
            self.returns_to = None
        self.on_release(self, attempt)

    def rank(self, now: float) -> float:
        """Lowest goes first: overdue calls, which rank below 0, and then the rest by arrival."""
        return -1 / self.number if now >= self.due else self.arrival
