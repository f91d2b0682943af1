"""Questions to a server's side routes, and lenient reading of the answers."""

from typing import Any
from urllib.parse import urlsplit

from msgspec import DecodeError, Struct, json

from forge import CallError, Endpoint, ErrorCode, Http
from forge.dialects import key_headers, native_url


class ProbeReply(Struct, frozen=True):
    route: str
    status: int = 0
    """0 when no reply came."""
    data: Any = None
    """The body, if it is JSON."""
    fault: CallError | None = None

    @property
    def body(self) -> Any:
        """The JSON of a successful reply. LM Studio puts errors under 200."""
        return self.data if self.status == 200 and not dig(self.data, "error") else None

    @property
    def inconclusive(self) -> bool:
        """The route may well exist, and answer next time."""
        return self.status in (0, 408, 429) or (self.status >= 500 and self.status != 501)

    @property
    def complaint(self) -> str:
        said = text(self.data, "error", "message") or text(self.data, "error") or text(self.data, "message")
        return " ".join((said or "").split())

    def error(self, code: ErrorCode = ErrorCode.SERVER) -> CallError:
        if self.fault is not None:
            return self.fault
        said = self.complaint or "not the reply that was expected"
        return CallError(code, f"{self.route} gave HTTP {self.status}: {said}", status=self.status)


class ProbeClient(Struct, frozen=True):
    """Asks one endpoint's side routes."""

    http: Http
    endpoint: Endpoint
    timeout: float
    api: str = "openai"
    """Says which header carries the key."""

    async def ask(self, url: str, body: Any = None) -> ProbeReply:
        route = urlsplit(url).path
        headers = key_headers(self.endpoint, self.api)
        try:
            response = await self.http.fetch(
                self.endpoint, url, headers=headers, json=body, timeout=self.timeout
            )
        except CallError as fault:
            return ProbeReply(route, fault=fault)
        try:
            return ProbeReply(route, response.status, json.decode(response.body))
        except DecodeError, UnicodeDecodeError, RecursionError:
            return ProbeReply(route, response.status)

    async def native(self, path: str, body: Any = None) -> ProbeReply:
        return await self.ask(native_url(self.endpoint, path), body)


def dig(value: Any, *path: str) -> Any:
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def text(value: Any, *path: str) -> str | None:
    found = dig(value, *path)
    return found if isinstance(found, str) and found else None


def size(value: Any, *path: str) -> int | None:
    """A positive whole number. Servers write 0 or -1 for one that they do not know."""
    found = dig(value, *path)
    return found if type(found) is int and found > 0 else None


def flag(value: Any, *path: str) -> bool | None:
    found = dig(value, *path)
    return found if isinstance(found, bool) else None


def words(value: Any, *path: str) -> tuple[str, ...] | None:
    found = dig(value, *path)
    return tuple(each for each in found if isinstance(each, str)) if isinstance(found, list) else None


def entries(value: Any, key: str, named_by: str) -> dict[str, Any] | None:
    """The list at `key` by each entry's name, or None if it is no such list."""
    found = dig(value, key)
    if not isinstance(found, list):
        return None
    named = {name: each for each in found if (name := text(each, named_by))}
    return named if named or not found else None


def other_names(name: str, *others: str | None) -> tuple[str, ...]:
    return tuple(dict.fromkeys(other for other in others if other and other != name))


def takes_images(entry: Any) -> bool | None:
    modalities = words(entry, "architecture", "input_modalities")
    return "image" in modalities if modalities else None
