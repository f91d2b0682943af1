"""A cap on calls in flight for a server that takes more than it can serve, and does not say so."""

import sys

_FIRST_REST, _LONGEST_REST = 8, 128


class Congestion:
    """Falls on a sign of too many calls, rests for some replies, and then grows by half at a time.

    Each fall makes the next rest longer, since a try that goes too far may cost replies.
    """

    def __init__(self) -> None:
        self.cap = sys.maxsize
        self.changes = 0
        """A call that was granted before the latest change says little about the present cap."""
        self._rest = 0
        self._next_rest = _FIRST_REST

    def failed(self, changes: int, in_flight: int) -> None:
        """Calls that were sent together fail together, and halve it once."""
        if changes == self.changes and in_flight > 1:
            self._lower(changes, in_flight // 2)

    def answered(self, changes: int, position: int, timeouts_waited: float) -> None:
        if timeouts_waited > 1:
            # It outlasted its timeout in the server's queue. Keep the calls that wait half as long.
            self._lower(changes, max(1, int(position / timeouts_waited / 2)))
        elif changes == self.changes and position >= self.cap:
            if self._rest:
                self._rest -= 1
            else:
                self.cap += max(1, self.cap // 2)
                self.changes += 1

    def _lower(self, changes: int, cap: int) -> None:
        self.cap = min(self.cap, cap)
        if changes == self.changes:
            self.changes += 1
            self._rest, self._next_rest = self._next_rest, min(2 * self._next_rest, _LONGEST_REST)
