"""Hides secrets in text, and tells the log which values to hide as soon as they are known."""

import logging
import re
from collections.abc import Iterable


class ScrubbingHandler(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.secrets: tuple[str, ...] = ()

    def scrub(self, text: str) -> str:
        return scrubbed(text, self.secrets)


def scrubbed(text: str, secrets: Iterable[str]) -> str:
    """In any letter case, since a key in another case gives most of it away."""
    folded = text.casefold()
    for secret in secrets:
        if secret.casefold() in folded:
            text = re.sub(re.escape(secret), "***", text, flags=re.I)
    return text


def scrubbed_bytes(data: bytes, secrets: Iterable[str]) -> bytes:
    for secret in map(str.encode, secrets):
        if secret.lower() in data.lower():
            data = re.sub(re.escape(secret), b"***", data, flags=re.I)
    return data


def keep_secret(secrets: Iterable[str]) -> None:
    """Earlier secrets stay hidden: calls under way may still hold a key that was since replaced."""
    for handler in _handlers():
        handler.acquire()  # Tasks are read on several threads.
        handler.secrets = tuple(sorted({*handler.secrets, *secrets}, key=len, reverse=True))
        handler.release()


def scrubbed_as_logged(text: str) -> str:
    """Without any secret of any file that the command has read."""
    return scrubbed(text, (secret for handler in _handlers() for secret in handler.secrets))


def _handlers() -> list[ScrubbingHandler]:
    return [each for each in logging.getLogger().handlers if isinstance(each, ScrubbingHandler)]
