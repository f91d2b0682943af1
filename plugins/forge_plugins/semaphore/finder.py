"""The search for a server's best number of calls in flight, when nothing states it."""

from math import inf

from msgspec import Struct

from forge import Attempt, Endpoint

_MOST = 4096
_SMALLEST_TRIAL = 32
_LONGEST_REST = 32
_MOST_STEPS_AHEAD = 3
"""Steps of the climb that first tokens may make before a whole reply shows that they were harmless."""
_FIRST_TOKEN_NOISE = 0.2
_UNNOTICED = 0.005
"""Seconds of delay that are no sign of a queue."""
_HARMLESS = 0.025
"""Calls this quick gain nothing from a lower limit."""


class _Tally(Struct):
    calls: int = 0
    seconds: float = 0
    first_token_seconds: float = 0
    work: float = 0
    positions: int = 0

    def add(self, attempt: Attempt, position: int) -> None:
        self.calls += 1
        self.seconds += attempt.seconds + 1e-6  # A coarse clock can say 0.
        self.first_token_seconds += attempt.first_token_seconds or 0
        self.work += _work(attempt)
        self.positions += position

    @property
    def mean_seconds(self) -> float:
        return self.seconds / self.calls if self.calls else 0

    @property
    def pace(self) -> float:
        return self.seconds / self.work if self.calls else inf

    @property
    def in_flight(self) -> float:
        return self.positions / self.calls

    @property
    def throughput(self) -> float:
        """By Little's law, which idle spells and pauses do not disturb."""
        return self.in_flight / self.pace


class LimitFinder:
    """Finds how many calls a server can use at once, when nothing says so.

    Too many only queue at the server, while too few waste it, so the search leans high. It runs in trials,
    one limit each. At first the limit quadruples as soon as a call at the top of it comes back unslowed,
    or nearly all its calls are streaming at once and begin promptly, which a queue would not allow.
    From then on whole trials are compared by throughput: a step that pays is repeated, and one that does
    not is undone.
    """

    def __init__(self, start_at: int = 1) -> None:
        self.limit = start_at
        self.trial = 0
        self._tally = _Tally()
        self._climbing = True
        self._unqueued = _Tally()
        """The calls of the first climb, less those of its latest trial."""
        self._before: tuple[int, float] | None = None
        """The limit and the throughput before the step that is on trial."""
        self._best_pace = inf
        self._rest = 0
        self._next_rest = 1
        self._best_first_token = inf
        self._steps_ahead = 0

    def began(self, seconds: float, streaming: int) -> bool:
        """A reply has begun after `seconds`, and `streaming` are being written. True if the limit rose."""
        self._best_first_token = min(self._best_first_token, seconds)
        rises = (
            self._climbing
            and streaming > 0.75 * self.limit
            and self.limit < _MOST
            and self._steps_ahead < _MOST_STEPS_AHEAD
            and seconds <= 2 * self._best_first_token + _FIRST_TOKEN_NOISE
        )
        if rises:
            self._steps_ahead += 1
            self._begin(min(_MOST, 4 * self.limit))
        return rises

    def answered(self, attempt: Attempt, trial: int, position: int) -> None:
        if trial != self.trial:
            if self._climbing:
                self._unqueued.add(attempt, position)
            return
        self._tally.add(attempt, position)
        endpoint = attempt.target.endpoint
        if position > 1 and timeouts_waited(attempt) > 0.7 and not self._unslowed(attempt):
            self._retreat(self.limit * 3 // 4)
        elif (
            self._climbing
            and position > 0.75 * self.limit
            and self._unslowed(attempt)
            and self._raised(4, endpoint) > self.limit
        ):
            self._begin(self._raised(4, endpoint))
            self._unqueued.add(attempt, position)
            self._steps_ahead = 0
        elif self._tally.calls >= max(_SMALLEST_TRIAL, 2 * self.limit):
            self._judge(endpoint)

    def failed(self, trial: int) -> None:
        if trial == self.trial:
            self._retreat(self.limit // 2)

    def _unslowed(self, attempt: Attempt) -> bool:
        """Behind a standing queue every call is slow, so one quick call shows that there is none."""
        expected = min(self._unqueued.pace, self._best_pace) * _work(attempt)
        usual = (self._unqueued if self._unqueued.calls else self._tally).mean_seconds
        return attempt.seconds <= expected + min(expected, usual) / 2 + _UNNOTICED

    def _judge(self, endpoint: Endpoint) -> None:
        tally, limit = self._tally, self.limit
        self._best_pace = min(self._best_pace, tally.pace, self._unqueued.pace)
        queueing = tally.pace > 2.5 * self._best_pace and tally.mean_seconds > _HARMLESS and limit > 1
        if tally.in_flight < 0.7 * limit and not queueing:
            self._begin(limit)  # Something else held calls back, so the limit was not tested.
            return
        self._climbing, self._unqueued = False, _Tally()
        before, self._before = self._before, None
        if before is not None:
            old_limit, gain = before[0], tally.throughput / before[1]
            if limit < old_limit and gain < 0.85:
                self._best_pace = tally.pace  # The calls had grown slower; there was no queue.
                self._settle(old_limit)
            elif limit > old_limit and gain < 1 + 0.1 * (limit / old_limit - 1):
                self._settle(old_limit)
            elif limit < old_limit and not queueing:
                self._settle(limit)
            else:
                self._step(limit < old_limit, endpoint)
        elif self._rest:
            self._rest -= 1
            self._begin(limit)
        else:
            self._step(queueing, endpoint)

    def _step(self, down: bool, endpoint: Endpoint) -> None:
        limit = max(1, round(self._tally.in_flight / 2)) if down else self._raised(2, endpoint)
        if limit != self.limit:
            self._before = self.limit, self._tally.throughput
        self._begin(limit)

    def _raised(self, factor: float, endpoint: Endpoint) -> int:
        """As far as is safe: if the server is full already, the added calls wait half a timeout at most.

        Where replies are slow, no step is that safe. So calls that show no queue may always double.
        """
        tally, timeout = self._tally, endpoint.timeout
        doubt = 1 + 3 / (tally.calls + self._unqueued.calls)  # The first calls back are the short ones.
        seconds = doubt * max(tally.mean_seconds, self._unqueued.mean_seconds)
        factor = min(factor, timeout.total / 2 / seconds)
        if endpoint.stream:
            spare = timeout.first_token / 2 - tally.first_token_seconds / tally.calls
            factor = min(factor, 1 + spare / seconds)
        if tally.pace <= 1.25 * min(self._unqueued.pace, self._best_pace):
            factor = max(factor, 2)
        return max(self.limit, min(_MOST, int(self.limit * factor)))

    def _retreat(self, limit: int) -> None:
        self._climbing, self._before = False, None
        self._settle(max(1, limit))

    def _settle(self, limit: int) -> None:
        self._rest, self._next_rest = self._next_rest, min(2 * self._next_rest, _LONGEST_REST)
        self._begin(limit)

    def _begin(self, limit: int) -> None:
        self.limit, self._tally = limit, _Tally()
        self.trial += 1


def _work(attempt: Attempt) -> float:
    """About what a call costs a server, in output tokens, so that a long reply is not taken for a queue."""
    usage = attempt.usage
    if usage is None:
        return 16
    return 16 + usage.output_tokens + max(0, usage.input_tokens - usage.cached_tokens) / 32


def timeouts_waited(attempt: Attempt) -> float:
    """How long the reply kept the call waiting, as a multiple of its timeout."""
    endpoint = attempt.target.endpoint
    if endpoint.stream and attempt.first_token_seconds is not None:
        return attempt.first_token_seconds / endpoint.timeout.first_token
    return attempt.seconds / endpoint.timeout.total
