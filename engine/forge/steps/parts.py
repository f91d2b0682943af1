"""Cuts a list into parts where its items say, so that an edit moves only the cuts that are near it."""

from bisect import bisect_left
from collections.abc import Callable, Iterator

Mark = Callable[[int], bytes]
"""A digest for the item at a place. Only those near a cut are asked for."""


def cut_into_parts(
    count: int, mark: Mark, fits: Callable[[range], bool], *, least: int, most: int | None
) -> Iterator[range]:
    """The places of each part's items.

    A part has at most `most` items, and `least` items are taken to fit whatever `fits` says. Every part
    but the last is at least half as long as it could be.
    """
    start = 0
    while start < count:
        left = count - start
        length = _longest(start, min(least, left), min(most or left, left), fits)
        end = start + length
        if length < left:
            end = _best_end(mark, range(start + (length + 1) // 2, end + 1))
        yield range(start, end)
        start = end


def halves(mark: Mark, part: range) -> tuple[range, range]:
    """Of a part with at least two items. Each has a quarter of them or more."""
    margin = max(1, len(part) // 4)
    end = _best_end(mark, range(part.start + margin, part.stop - margin + 1))
    return range(part.start, end), range(end, part.stop)


def _best_end(mark: Mark, ends: range) -> int:
    """After the item with the smallest digest, so that parts which start a little apart mostly end alike."""
    return min(reversed(ends), key=lambda end: mark(end - 1))


def _longest(start: int, least: int, most: int, fits: Callable[[range], bool]) -> int:
    def is_too_long(length: int) -> bool:
        return not fits(range(start, start + length))

    while least < most:  # By doubling, so that no prompt much longer than the window is rendered.
        longer = min(2 * least, most)
        if is_too_long(longer):
            return least + bisect_left(range(least + 1, longer), True, key=is_too_long)
        least = longer
    return least
