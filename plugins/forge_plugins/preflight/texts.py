"""Texts to embed or rerank, on a server that may cut a long one without a word."""

from forge import CallError, ErrorCode, Request, Target
from forge_plugins.preflight.counts import count_pieces, fewest_tokens

_SMALLEST_WINDOW = 128
"""That of the multilingual MiniLM models."""
_MARKERS = 2
"""The tokens that open and close a text, which a server may leave out of its count."""
_NEAR = 0.9
_SPLIT = "Split it with the chunks filter."


def _with_query(request: Request) -> list[str]:
    if request.purpose == "rerank":
        return [f"{request.messages[0].content} {text}" for text in request.texts]
    return request.texts


def check_without_window(request: Request, target: Target) -> None:
    """Nothing in a reply shows a small cut, so only a text that fits any model is sent."""
    room = _SMALLEST_WINDOW - _MARKERS
    if any(len(text) > room and count_pieces(text) > room for text in _with_query(request)):
        raise CallError(
            ErrorCode.OVERFLOW,
            f"{target.endpoint.id} does not say how long a text {target.model} takes, and may cut one of "
            f"over {_SMALLEST_WINDOW} tokens without a word. Set models.{target.model}.context_window.",
        )


def verify_texts(request: Request, target: Target, window: int, read: int) -> None:
    """`read` is the server's count for all the texts, or 0. The model's tokenizer is not forge's.

    Among many texts, one that is near the window is enough to raise. They are then sent in halves, until
    it goes alone and has a count of its own.
    """
    texts, where = _with_query(request), f"{target.model} on {target.endpoint.id}"
    if request.purpose == "embed" and _SMALLEST_WINDOW <= read < fewest_tokens("\n".join(texts), read):
        raise CallError(ErrorCode.OVERFLOW, f"{where} read only {read:,} tokens of a longer text. {_SPLIT}")
    if all(len(text.encode(errors="replace")) + _MARKERS <= window for text in texts):
        return
    pieces = [count_pieces(text) + _MARKERS for text in texts]
    longest = read * max(pieces) / sum(pieces) if read else max(pieces)
    if longest >= (window * _NEAR if read and len(texts) > 1 else window - _MARKERS):
        message = f"the text fills the {window:,}-token window of {where}, which may have cut it. {_SPLIT}"
        raise CallError(ErrorCode.OVERFLOW, message)
