"""Puts a page's words in the order in which they are read.

Most programs store text in that order, columns and tables included, so the stored order is kept. It is
mended only where the page contradicts it, as where a browser paints a positioned element last.
"""

from itertools import pairwise

from msgspec import Struct

_MOST_LINES = 1000
"""A page with more is a map or a chart, which has no order."""


class Box(Struct, gc=False):
    left: float
    bottom: float
    right: float
    top: float

    @property
    def height(self) -> float:
        return self.top - self.bottom

    def is_level_with(self, other: Box) -> bool:
        shared = min(self.top, other.top) - max(self.bottom, other.bottom)
        return shared > min(self.height, other.height) / 2

    def is_over(self, other: Box) -> bool:
        shared = min(self.right, other.right) - max(self.left, other.left)
        narrower = min(self.right - self.left, other.right - other.left)
        return self.bottom + self.height / 4 > other.top and shared > narrower / 2

    def touches(self, after: Box) -> bool:
        return abs(after.left - self.right) < self.height / 8 and self.is_level_with(after)

    def gap_to(self, other: Box) -> float:
        """Across the page. Negative if they overlap."""
        return max(self.left, other.left) - min(self.right, other.right)


class Word(Struct, gc=False):
    text: str
    space: str
    """The white space before it."""
    box: Box | None
    """None if it is not upright."""
    is_typed_in: bool = False
    """It is in a form's field, which is stored apart from its label."""


class _Line:
    def __init__(self, words: list[Word]) -> None:
        self.words = words
        self.box = _around(words)

    def takes(self, other: _Line) -> bool:
        """Whether `other` fills a gap in this line, or touches its end."""
        if not (self.box and other.box and self.box.is_level_with(other.box)):
            return False
        boxes = [word.box for word in self.words if word.box]
        gaps = [min(word.box.gap_to(box) for box in boxes) for word in other.words if word.box]
        reach = other.box.height * 0.4
        is_near = self.box.gap_to(other.box) < reach
        is_label = other.words[0].is_typed_in and self.box.left < other.box.left
        return min(gaps) > -reach / 2 and (is_near or is_label)

    def add(self, other: _Line) -> None:
        self.words = sorted(self.words + other.words, key=lambda word: word.box.left if word.box else 0)
        for before, word in pairwise(self.words):
            if before.box and word.box:
                word.space = " " * (before.box.gap_to(word.box) > word.box.height / 8)
        self.box = _around(self.words)

    @property
    def text(self) -> str:
        return self.words[0].text + "".join([word.space + word.text for word in self.words[1:]])


def _around(words: list[Word]) -> Box | None:
    boxes = [word.box for word in words if word.box]
    if len(boxes) < len(words):
        return None
    # Its height is that of its widest word, and not of a tall bracket.
    widest = max(boxes, key=lambda box: box.right - box.left)
    return Box(min(box.left for box in boxes), widest.bottom, max(box.right for box in boxes), widest.top)


def lines_in_order(words: list[Word]) -> list[str]:
    lines = _lines(words)
    if len(lines) > _MOST_LINES:
        return [line.text for line in lines]
    placed: list[_Line] = []
    for run in _runs(lines):
        if len(run) == 1 or run[0].words[0].is_typed_in:
            run = [line for line in run if not _joined(line, placed)]
        placed = _with_run(placed, run)
    return [line.text for line in placed]


def _lines(words: list[Word]) -> list[_Line]:
    groups = [[word] for word in words[:1]]
    for before, word in pairwise(words):
        has_jumped = before.box and word.box and not before.box.is_level_with(word.box)
        if "\n" in word.space or has_jumped or before.is_typed_in != word.is_typed_in:
            groups.append([])
        groups[-1].append(word)
    return list(map(_Line, groups))


def _runs(lines: list[_Line]) -> list[list[_Line]]:
    """Lines that follow each other closely down the page, as those of a paragraph do."""
    runs = [[line] for line in lines[:1]]
    for before, line in pairwise(lines):
        above, box = before.box, line.box
        if not (above and box and above.is_over(box) and above.bottom - box.top < box.height):
            runs.append([])
        runs[-1].append(line)
    return runs


def _joined(line: _Line, placed: list[_Line]) -> bool:
    if not (box := line.box) or not (takers := [each for each in placed if each.takes(line)]):
        return False
    min(takers, key=lambda each: each.box.gap_to(box) if each.box else 0).add(line)
    return True


def _with_run(placed: list[_Line], run: list[_Line]) -> list[_Line]:
    """A run comes before the lines that it stands over."""
    if not run or not (box := run[-1].box):
        return placed + run
    under = [at for at, each in enumerate(placed) if each.box and box.is_over(each.box)]
    if not under:
        return placed + run
    start = under[0]
    rest = [each for at, each in enumerate(placed[start:], start) if at not in under]
    # A footer that is stored first moves down. Moving the run up would put it before the column on its left.
    beside = (each.box for each in rest if each.box and each.box.right < box.left)
    if len(under) <= 2 and any(each.top > box.top for each in beside):
        return [*placed[:start], *rest, *run, *(placed[at] for at in under)]
    return [*placed[:start], *run, *placed[start:]]
