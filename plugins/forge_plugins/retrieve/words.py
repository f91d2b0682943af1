"""BM25, by SQLite's FTS5."""

import asyncio
import unicodedata
from collections.abc import Iterable
from itertools import pairwise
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


class WordIndex:
    def __init__(self, pairs: Iterable[tuple[Row, Any]]) -> None:
        self._corpus = Corpus(pairs)
        self._lock = asyncio.Lock()  # Rows wait here, and not in threads that other steps need.
        db = self._corpus.db
        db.create_function("spaced", 1, _spaced)
        db.execute(f"""CREATE VIRTUAL TABLE words USING fts5(text, content='', tokenize="{_TOKENIZER}")""")
        db.execute("INSERT INTO words (rowid, text) SELECT place, spaced(text) FROM corpus")
        db.commit()

    async def search(self, context: StepContext, query: str, top: int) -> list[Hit]:
        async with self._lock:
            hits: list[Hit] = await context.call(self._best, query=query, top=top)
        return hits

    def _best(self, query: str, top: int) -> list[Hit]:
        # Each word is quoted and holds only letters, so nothing in a query is FTS5's syntax.
        words = " OR ".join(f'"{word}"' for word in dict.fromkeys(_WORD.findall(_spaced(query))))
        best = "SELECT rowid, -bm25(words) FROM words WHERE words MATCH ? ORDER BY 2 DESC, rowid LIMIT ?"
        return self._corpus.hits(self._corpus.select(best, words, top)) if words else []


def _spaced(text: str) -> str:
    """Where words cannot be told apart, each letter and each pair of neighbours stands for one."""

    def grams(run: regex.Match[str]) -> str:
        letters = _LETTER.findall(run[0])
        return " ".join(["", *letters, *map("".join, pairwise(letters)), ""])

    if text.isascii():
        return text.lower()
    text = unicodedata.normalize("NFKC", text).casefold()
    return _UNSPACED.sub(grams, text.replace("\N{VARIATION SELECTOR-16}", " "))
