"""The filters that forge adds to Jinja's. Each fails rather than guesses."""

from collections.abc import Callable
from typing import Any

from forge_plugins.filters import common, grading

FILTERS: dict[str, Callable[..., Any]] = {
    "number": common.number,
    "extract": common.extract,
    "matches": common.matches,
    "majority": common.majority,
    "zip": common.zipped,
    "chunks": common.chunks,
    "similarity": common.similarity,
    "fromjson": grading.fromjson,
    "satisfies": grading.satisfies,
    "pass_at": grading.pass_at,
    "token_f1": grading.token_f1,
    "shuffle": grading.shuffle,
    "bucket": grading.bucket,
}
