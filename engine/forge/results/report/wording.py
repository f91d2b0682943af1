"""Numbers and text as a page shows them."""

import re
from collections.abc import Sequence
from difflib import SequenceMatcher
from typing import Any

from markupsafe import Markup
from msgspec.structs import replace

from forge.core.figures import CheckResult
from forge.core.summary import Summary
from forge.core.text import printable
from forge.results.text import combination_finder
from forge.templating.values import as_text

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
# Chinese and Japanese have no spaces, so each of their characters is a word.
_WORDS = re.compile(r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]+|\s+|.", re.DOTALL)
_MOST_COMPARED_WORDS = 3_000
_SHORT_VALUE_CHARS = 48

Marked = list[tuple[str, bool]]
"""The pieces of a text, and whether each is one that the other text lacks."""


def visible(text: str) -> str:
    """Direction marks stay, as a page keeps each text's to itself."""
    return _CONTROLS.sub(lambda match: printable(match[0]), text.replace("\r\n", "\n"))


def line(text: str, width: int = 400) -> str:
    text = visible(" ".join(text[: width * 8].split()))
    return text if len(text) <= width else f"{text[: width - 1]}…"


def wrapped(text: str) -> Markup:
    """A long name may then break after an underscore, and not within a word."""
    return Markup("_<wbr>").join(text.split("_"))


def _shared_start(a: Sequence[str], b: Sequence[str]) -> int:
    if a == b:
        return len(a)
    pairs = enumerate(zip(a, b, strict=False))
    return next((place for place, (one, other) in pairs if one != other), min(len(a), len(b)))


def from_first_difference(texts: list[str], width: int) -> list[str]:
    """Long texts often start alike, so they are cut to start just before they differ."""
    shared = texts[0][: _shared_start(min(texts), max(texts))]
    if len(set(texts)) > 1 and max(map(len, texts)) > width and (start := len(shared) - width // 4) > 0:
        start = shared.find(" ", start) + 1 or start
        texts = [f"…{text[start:]}" for text in texts]
    return [line(text, width) for text in texts]


def marked(old: str, new: str) -> tuple[Marked, Marked]:
    """Where too much differs to compare quickly, all between the first change and the last is marked."""
    a, b = _WORDS.findall(old), _WORDS.findall(new)
    start = _shared_start(a, b)
    end = _shared_start(a[start:][::-1], b[start:][::-1])
    middles = a[start : len(a) - end], b[start : len(b) - end]
    same = [(0, 0, start)]
    if max(map(len, middles)) <= _MOST_COMPARED_WORDS:
        for i, j, size in SequenceMatcher(None, *middles).get_matching_blocks():
            if "".join(middles[0][i : i + size]).strip():  # A space does not split a change in two.
                same.append((start + i, start + j, size))
    same.append((len(a) - end, len(b) - end, end))
    return _pieces(a, [(i, size) for i, _, size in same]), _pieces(b, [(j, size) for _, j, size in same])


def _pieces(words: list[str], same: list[tuple[int, int]]) -> Marked:
    pieces, done = [], 0
    for start, size in same:
        pieces += [("".join(words[done:start]), True), ("".join(words[start : start + size]), False)]
        done = start + size
    return [piece for piece in pieces if piece[0]]


def with_short_matrices(summary: Summary) -> Summary:
    """Long values, such as prompts, are numbered and named by the words in which they differ."""
    matrices = [each.matrix for each in summary.combinations]
    short: list[dict[str, Any]] = [{} for _ in matrices]
    for name in matrices[0]:
        texts = list(dict.fromkeys(as_text(each.get(name)) for each in matrices))
        names = None
        if any(len(text) > _SHORT_VALUE_CHARS or not text.isprintable() for text in texts):
            parts = enumerate(from_first_difference(texts, _SHORT_VALUE_CHARS), 1)
            cleaned = (f"({number}) {''.join(filter(str.isprintable, part))}" for number, part in parts)
            names = dict(zip(texts, cleaned, strict=True))
        for matrix, shown in zip(matrices, short, strict=True):
            shown[name] = names[as_text(matrix.get(name))] if names else matrix.get(name)
    index_of = combination_finder(matrices)
    return replace(
        summary,
        combinations=[
            replace(each, matrix=own) for each, own in zip(summary.combinations, short, strict=True)
        ],
        comparisons=[
            replace(each, a=short[index_of(each.a)], b=short[index_of(each.b)])
            for each in summary.comparisons
        ],
    )


def number(value: float) -> str:
    return f"{value:,.0f}"


def percent(share: float) -> str:
    """Only all is 100%, and only none is 0%."""
    if 0.999 < share < 1 - 1e-12:
        return ">99.9%"
    if 1e-12 < share < 0.001:
        return "<0.1%"
    return f"{round(share * 100, 1):g}%"


def check_rate(check: CheckResult) -> str:
    """A rate that fell short is never rounded up to what it needed."""
    if check.rate is None:
        return "no rows"
    if not check.held and round(check.rate, 3) >= check.min_rate:
        return f"<{check.min_rate * 100:g}%"
    return percent(check.rate)


def duration(seconds: float) -> str:
    if seconds >= 3600:
        return f"{seconds / 3600:.3g} h"
    if seconds >= 120:
        return f"{seconds / 60:.3g} min"
    return f"{seconds:.3g} s" if seconds >= 0.9995 or not seconds else f"{seconds * 1000:.3g} ms"


def place(share: float) -> str:
    """A coordinate in an SVG."""
    return f"{share * 100:.2f}%"


def dollars(usd: float) -> str:
    if 0 < usd < 0.0001:
        return f"${usd:.8f}".rstrip("0") if usd >= 1e-8 else "<$0.00000001"
    return f"${usd:,.4f}" if 0 < usd < 1 else f"${usd:,.2f}"
