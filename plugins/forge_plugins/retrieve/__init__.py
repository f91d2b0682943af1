"""`uses: retrieve`: the rows of a corpus that best match a query, by its words or by its vector."""

from collections.abc import Awaitable, Callable
from importlib.util import find_spec
from typing import Any

from msgspec import Struct, json

from forge import CallError, ErrorCode, Row, StepContext, StepSetup, UsageError, missing_extra
from forge_plugins.retrieve.corpus import SCORE, Hit
from forge_plugins.retrieve.words import WordIndex

Search = Callable[[StepContext, str, int], Awaitable[list[Hit]]]

_CANDIDATES_PER_RESULT = 4
_FEWEST_CANDIDATES = 20


class Options(Struct, forbid_unknown_fields=True, rename={"source": "from"}):
    query: str
    source: str | dict[str, Any]
    text: str = "text"
    top: int | str = 5
    rerank: str | None = None


class Retrieve:
    def __init__(self, setup: StepSetup) -> None:
        options = setup.options_as(Options)
        self._query = setup.template(options.query)
        self._top = setup.data(options.top)
        if "{{" not in str(options.top):
            _count(options.top)
        self._search = (_by_vector if "model" in setup.keys else _by_words)(setup, options)
        self._rerank = setup.reranker(model=options.rerank) if options.rerank else None

    async def __call__(self, context: StepContext) -> list[Row]:
        query = self._query(context.names)
        if not query.strip():
            raise CallError(ErrorCode.TEMPLATE, "the query is empty for this row")
        try:
            top = _count(self._top(context.names))
        except UsageError as error:
            raise CallError(ErrorCode.TEMPLATE, str(error)) from None
        if self._rerank is None:
            hits = await self._search(context, query, top)
        elif hits := await self._search(
            context, query, max(_CANDIDATES_PER_RESULT * top, _FEWEST_CANDIDATES)
        ):
            scores = await self._rerank(context, query, [hit.text for hit in hits])
            hits = [hit._replace(score=score) for hit, score in zip(hits, scores, strict=True)]
            hits = sorted(hits, key=lambda hit: -hit.score)[:top]
        return [hit.row | {SCORE: hit.score} for hit in hits]


def _count(top: Any) -> int:
    if not (str(top).isdecimal() and 0 < int(top) < 2**31):
        raise UsageError(f"top must be a whole number from 1, not {top!r}")
    return int(top)


def _by_words(setup: StepSetup, options: Options) -> Search:
    index = setup.table(options.source, options.text, WordIndex)
    return lambda context, query, top: index().search(context, query, top)


def _by_vector(setup: StepSetup, options: Options) -> Search:
    if find_spec("numpy") is None:
        raise missing_extra("vectors", "retrieval with a model")
    from forge_plugins.retrieve.vectors import VectorIndexes

    indexes, embed = setup.table(options.source, options.text, VectorIndexes), setup.embedder()
    model = setup.data([setup.keys["model"], setup.keys.get("dimensions")])

    def search(context: StepContext, query: str, top: int) -> Awaitable[list[Hit]]:
        return indexes().of(json.encode(model(context.names))).search(context, embed, query, top)

    return search
