"""Whether a finite set of numbers sums to at least 0, judged from some that are drawn without replacement.

Each answer has a bettor who stakes on every next number being on that answer's side of the mean that the
undrawn ones would have if the sum were exactly 0. If the answer is wrong, the wealth is a nonnegative
supermartingale, so by Ville's inequality it ever reaches 1 / error with a chance of at most `error`,
however often it is looked at. The method is Waudby-Smith and Ramdas's betting without replacement.
"""

from collections.abc import Iterator

ERROR = 0.01
"""The chance of a wrong verdict, which a run's gates share."""
_STAKES = (0.9, 0.7, 0.5, 0.35, 0.25, 0.15, 0.08, 0.03, 0.01)
"""Shares of what a bettor could lose. The wealth is split among them: near gates need small stakes."""
_ROUNDING = 1e-6
_SMALLEST_ROUND = 16


class _Bettor:
    def __init__(self) -> None:
        self._parts = [1 / len(_STAKES)] * len(_STAKES)

    def bet(self, gain: float, worst_loss: float) -> float:
        """Gives the wealth afterwards."""
        if worst_loss > _ROUNDING:
            odds = max(-1, gain / worst_loss)
            self._parts = [
                part * (1 + stake * odds) for part, stake in zip(self._parts, _STAKES, strict=True)
            ]
        return sum(self._parts)


class SumTest:
    def __init__(self, size: int, low: float, high: float, error: float) -> None:
        """There are `size` numbers, each from `low` to `high`."""
        self.holds: bool | None = None
        """Whether the sum is at least 0; None until that is known."""
        self._left = size
        self._low, self._high = low, high
        self._enough = 1 / error
        self._sum = 0.0
        self._for, self._against = _Bettor(), _Bettor()

    def add(self, value: float) -> None:
        """Numbers must come in the order drawn."""
        if self.holds is not None:
            return
        even = -self._sum / self._left
        self._sum += value
        self._left -= 1
        if self._sum + self._left * self._low >= 0:
            self.holds = True
        elif self._sum + self._left * self._high < -_ROUNDING:
            self.holds = False
        elif self._for.bet(value - even, even - self._low) >= self._enough:
            self.holds = True
        elif self._against.bet(even - value, self._high - even) >= self._enough:
            self.holds = False


def round_ends(size: int) -> Iterator[int]:
    """After how many rows a run looks. A round adds an eighth, so little is bought past the deciding row."""
    end = 0
    while end < size:
        end = min(size, end + max(_SMALLEST_ROUND, end // 8))
        yield end
