"""BM25, by SQLite's FTS5."""

import asyncio
import unicodedata
from array import array
from collections.abc import Iterable
from heapq import nlargest
from itertools import compress, count, pairwise
from typing import Any

import regex

from forge import Row, StepContext
from forge_plugins.retrieve.corpus import Corpus, Hit

# Marks belong to their words, or Hindi and Arabic would fall apart into letters.
_TOKENIZER = "porter unicode61 remove_diacritics 2 categories 'L* N* M*'"
_WORD = regex.compile(r"[\p{L}\p{N}\p{M}]+")
_UNSPACED = regex.compile(
    r"[\p{Han}\p{Hiragana}\p{Katakana}ー\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]+"
)
"""Scripts that put no space between words or, like Korean, none before a word's endings."""
_LETTER = regex.compile(r"\X")
_FEW_ROWS = 10
"""If under one row in so many is found, listing them is quicker than looking at every row."""


class WordIndex:
    def __init__(self, pairs: Iterable[tuple[Row, Any]]) -> None:
        self._corpus = Corpus(pairs)
        self._lock = asyncio.Lock()  # Rows wait here, and not in threads that other steps need.
        db = self._corpus.db
        db.create_function("spaced", 1, _spaced)
        db.execute(f"""CREATE VIRTUAL TABLE words USING fts5(text, content='', tokenize="{_TOKENIZER}")""")
        db.execute("INSERT INTO words (rowid, text) SELECT place, spaced(text) FROM corpus")
        db.execute("CREATE TABLE postings (word PRIMARY KEY, places, scores)")
        db.commit()

    async def search(self, context: StepContext, query: str, top: int) -> list[Hit]:
        async with self._lock:
            hits: list[Hit] = await context.call(self._best, query=query, top=top)
        return hits

    def _best(self, query: str, top: int) -> list[Hit]:
        """A row's BM25 is a sum over the query's words. FTS5 would work out each again for every query."""
        words = list(map(self._postings, dict.fromkeys(_WORD.findall(_spaced(query)))))
        sums = [0.0] * self._corpus.size
        for places, scores in words:
            for place, score in zip(places, scores, strict=True):
                sums[place] += score
        found: Iterable[int] = compress(count(), sums)
        if sum(len(places) for places, _ in words) * _FEW_ROWS < len(sums):
            found = sorted({place for places, _ in words for place in places})
        return self._corpus.hits((place, sums[place]) for place in nlargest(top, found, sums.__getitem__))

    def _postings(self, word: str) -> tuple[array[int], array[float]]:
        """The rows that have the word, and what it adds to the score of each, which is above 0."""
        select = self._corpus.select
        for places, scores in select("SELECT places, scores FROM postings WHERE word = ?", word):
            return array("I", places), array("d", scores)
        # The word is quoted and holds only letters, so nothing in a query is FTS5's syntax.
        found = select("SELECT rowid, -bm25(words) FROM words WHERE words MATCH ?", f'"{word}"')
        postings = array("I", [place for place, _ in found]), array("d", [score for _, score in found])
        if found:  # Else a gateway's callers could fill the disk with words.
            select("INSERT INTO postings VALUES (?, ?, ?)", word, *postings)
        return postings


def _spaced(text: str) -> str:
    """Where words cannot be told apart, each letter and each pair of neighbours stands for one."""

    def grams(run: regex.Match[str]) -> str:
        letters = _LETTER.findall(run[0])
        return " ".join(["", *letters, *map("".join, pairwise(letters)), ""])

    if text.isascii():
        return text.lower()
    text = unicodedata.normalize("NFKC", text).casefold()
    return _UNSPACED.sub(grams, text.replace("\N{VARIATION SELECTOR-16}", " "))
