"""Text made fit to show: without secrets, control characters or commands to a CI runner."""

import json
import logging
import re
from collections.abc import Iterable
from urllib.parse import quote

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
# GitHub and Azure obey ##[name] and ##vso[name] anywhere in a line, and GitHub ::name:: at its start.
_HASH_COMMAND = re.compile(r"#(?=#(?:vso)?\[)", re.IGNORECASE)
_COLON_COMMAND = re.compile(r"^([^\S\n]*):(?=:[a-z])", re.IGNORECASE | re.MULTILINE)
# 16 characters with no space, among them 8 letters and digits in a row that make no word.
_GENERATED = re.compile(r"(?=\S{16,}$).*?(?=[A-Za-z]*[0-9]|[A-Za-z]*[a-z][A-Z])[A-Za-z0-9]{8}")


def printable(text: str) -> str:
    """Data and replies must not be able to drive a terminal."""
    return _CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def loggable(text: str) -> str:
    """Nor may they give a command to a CI runner."""
    return _COLON_COMMAND.sub(r"\1\\x3a", _HASH_COMMAND.sub(r"\\x23", printable(text)))


def printable_json(line: str) -> str:
    """The same value, spelt so that neither a terminal nor a CI runner acts on it."""
    return _HASH_COMMAND.sub(r"\\u0023", _CONTROLS.sub(lambda match: f"\\u{ord(match[0]):04x}", line))


def one_line(text: str, width: int = 400) -> str:
    text = loggable(" ".join(text.split()))
    return text if len(text) <= width else f"{text[: width - 1]}…"


def counted(count: int, noun: str, plural: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def common_length(one: str, other: str) -> int:
    """How many leading characters two texts share."""
    low, high = 0, min(len(one), len(other))
    while low < high:
        middle = (low + high + 1) // 2
        if other.startswith(one[low:middle], low):
            low = middle
        else:
            high = middle - 1
    return low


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


def spellings(secrets: set[str]) -> tuple[str, ...]:
    """As they are, and as JSON and URLs write them; longest first."""
    secrets = secrets | {form for each in secrets for form in (json.dumps(each)[1:-1], quote(each))}
    secrets |= {each.replace("/", escape) for each in secrets for escape in ("\\/", "%2F")}
    return tuple(sorted(secrets, key=lambda each: (-len(each), each)))


def looks_generated(secret: str) -> bool:
    """No model writes it by chance, so replies too can be cleared of it."""
    return _GENERATED.match(secret) is not None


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
