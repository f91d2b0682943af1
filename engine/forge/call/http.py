"""The one place where forge talks to a model server, directly or through a proxy."""

import asyncio
import ssl
import urllib.request
from collections.abc import Awaitable, Mapping
from functools import cache
from ipaddress import ip_address, ip_network
from typing import Any, NamedTuple

import aiohttp
from msgspec import json as msgjson
from yarl import URL

from forge.call.keys import CommandKey
from forge.core import limits
from forge.core.certificates import HOW_TO_TRUST, tls_context
from forge.core.errors import CallError, ErrorCode
from forge.core.servers import HttpResponse
from forge.core.settings import Endpoint, KeyCommand
from forge.core.text import scrubbed_bytes

NETWORK_ERRORS = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError)
_IDLE_SECONDS = 4  # Below the 5 s after which uvicorn and Node close an idle connection.


class _Destination(NamedTuple):
    url: URL
    proxy: str | None
    timeout: aiohttp.ClientTimeout
    tls: ssl.SSLContext | bool


class HttpClient:
    def __init__(self) -> None:
        self._session: aiohttp.ClientSession | None = None
        self._destinations: dict[tuple[Endpoint, str], _Destination] = {}
        self._tls_context = cache(tls_context)
        self._drops_connections: set[str] = set()
        self._keys: dict[KeyCommand, CommandKey] = {}

    def open(
        self,
        endpoint: Endpoint,
        url: str,
        headers: Mapping[str, str],
        json: Any,
        method: str = "",
        path: str = "",
    ) -> Awaitable[aiohttp.ClientResponse]:
        """Send a request and wait for the response's headers. The caller releases the response.

        `path` is what differs from call to call. It is percent-encoded already, and follows `url` as it is.
        """
        send = self._send if endpoint.key_command is None else self._send_with_printed_key
        return send(endpoint, url, headers, json, method, path)

    async def _send_with_printed_key(
        self, endpoint: Endpoint, url: str, headers: Mapping[str, str], json: Any, method: str, path: str
    ) -> aiohttp.ClientResponse:
        assert endpoint.key_command is not None
        source = self._key_source(endpoint, endpoint.key_command)

        async def send(key: str) -> aiohttp.ClientResponse:
            filled = {name: value.replace(endpoint.api_key or key, key) for name, value in headers.items()}
            response = await self._send(endpoint, url, filled, json, method, path)
            if response.status < 300:
                source.accepted(key)
            return response

        response = await send(key := await source.current())
        if response.status != 401:
            return response
        try:
            renewed = await source.renewed(key)
        except BaseException:
            response.release()
            raise
        if renewed == key:
            return response
        response.release()
        return await send(renewed)

    def _key_source(self, endpoint: Endpoint, command: KeyCommand) -> CommandKey:
        if command not in self._keys:
            self._keys[command] = CommandKey(endpoint, command)
        return self._keys[command]

    async def _send(
        self, endpoint: Endpoint, url: str, headers: Mapping[str, str], json: Any, method: str, path: str
    ) -> aiohttp.ClientResponse:
        if self._session is None:
            self._session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_SECONDS),
                cookie_jar=aiohttp.DummyCookieJar(),
                headers={"Content-Type": "application/json", "User-Agent": "forge"},
            )
        to = self._destinations.get((endpoint, url)) or self._destination(endpoint, url)
        if endpoint.headers:
            headers = {name.lower(): value for name, value in (*headers.items(), *endpoint.headers)}
        if endpoint.url in self._drops_connections:
            headers = {**headers, "Connection": "close"}
        response = await self._session.request(
            method or ("GET" if json is None else "POST"),
            _with_path(to.url, path) if path else to.url,
            data=None if json is None else msgjson.encode(json),
            headers=headers,
            proxy=to.proxy,
            timeout=to.timeout,
            ssl=to.tls,
            allow_redirects=False,  # A redirect could carry the key to another host.
        )
        # llama.cpp offers to keep a connection, but closes it after a stream, under the next request.
        if response.headers.get("Server") == "llama.cpp":
            self._drops_connections.add(endpoint.url)
        return response

    async def fetch(
        self,
        endpoint: Endpoint,
        url: str,
        *,
        headers: Mapping[str, str] | None = None,
        json: Any = None,
        timeout: float = 10,
    ) -> HttpResponse:
        if endpoint.key_command is not None:  # The program has its own time limit.
            await self._key_source(endpoint, endpoint.key_command).current()
        connected = False
        try:
            async with asyncio.timeout(timeout), await self.open(endpoint, url, headers or {}, json) as reply:
                connected = True
                whole = await read_whole(reply)
                return HttpResponse(whole.status, whole.headers, scrubbed_bytes(whole.body, endpoint.keys))
        except NETWORK_ERRORS as error:
            if isinstance(error, TimeoutError) and not isinstance(error, aiohttp.ClientError):
                message = f"no answer from {URL(url).path} in {timeout:g} s"
                raise CallError(ErrorCode.TIMEOUT, message, unreachable=not connected) from None
            raise network_error(error) from None

    def _destination(self, endpoint: Endpoint, url: str) -> _Destination:
        full = URL(url).extend_query(endpoint.query) if endpoint.query else URL(url)
        timeout = aiohttp.ClientTimeout(total=None, connect=endpoint.timeout.connect)
        proxy = None if endpoint.is_local else proxy_for(full)
        is_secure = full.scheme == "https" or (proxy is not None and URL(proxy).scheme == "https")
        to = self._destinations[endpoint, url] = _Destination(
            full, proxy, timeout, self._tls_context() if is_secure else True
        )
        return to

    async def aclose(self) -> None:
        for source in self._keys.values():
            await source.aclose()
        if self._session is not None:
            await self._session.close()


def _with_path(base: URL, path: str) -> URL:
    route, _, query = path.partition("?")
    query = "&".join(filter(None, (query, base.raw_query_string)))
    route = base.raw_path.rstrip("/") + route
    return URL(f"{base.origin()}{route or '/'}{'?' * bool(query)}{query}", encoded=True)


async def read_whole(response: aiohttp.ClientResponse) -> HttpResponse:
    """A response that is not a model's reply, and so has no reason to be large."""
    body = bytearray()
    async for data in response.content.iter_any():
        body += data
        if len(body) > limits.LISTING_BYTES:
            message = f"{response.url.path} sent more than {limits.LISTING_BYTES // limits.MB} MB"
            raise CallError(ErrorCode.SERVER, message, status=response.status)
    return HttpResponse(response.status, response.headers, bytes(body))


def network_error(error: BaseException) -> CallError:
    match error:
        case aiohttp.ConnectionTimeoutError():
            return CallError(ErrorCode.TIMEOUT, "timed out connecting", unreachable=True)
        case aiohttp.ClientConnectorCertificateError():
            reason = getattr(error.certificate_error, "verify_message", error.certificate_error)
            message = (
                f"the certificate of {error.host}:{error.port} is not trusted ({reason}). {HOW_TO_TRUST}"
            )
            return CallError(ErrorCode.TRANSPORT, message, unreachable=True)
        case aiohttp.ClientConnectorError():
            cause = error.os_error.strerror or error.os_error
            proxy = "the proxy " if isinstance(error, aiohttp.ClientProxyConnectionError) else ""
            message = f"cannot connect to {proxy}{error.host}:{error.port} ({cause})"
            return CallError(ErrorCode.TRANSPORT, message, unreachable=True)
        case aiohttp.ClientHttpProxyError():
            message = f"the proxy answered {error.status} {error.message}"
            return CallError(ErrorCode.TRANSPORT, message, unreachable=True)
        case aiohttp.ClientResponseError():
            return CallError(ErrorCode.TRANSPORT, f"the answer is not HTTP ({error.message})")
    return CallError(ErrorCode.TRANSPORT, f"the connection failed ({str(error) or type(error).__name__})")


def proxy_for(url: URL) -> str | None:
    """Called once for each URL: aiohttp's `trust_env` would use a thread for every request."""
    proxies = urllib.request.getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    if not proxy or urllib.request.proxy_bypass(f"{url.host}:{url.port}"):
        return None
    if any(_is_within(url.host or "", entry.strip()) for entry in proxies.get("no", "").split(",")):
        return None
    proxy = proxy if "://" in proxy else f"http://{proxy}"
    if not _is_http(proxy):
        # The value is left out of the message, as it may hold a password.
        name = f"{url.scheme.upper()}_PROXY" if url.scheme in proxies else "ALL_PROXY"
        message = f"{name} is not the address of an http or https proxy; mend it, or use NO_PROXY"
        raise CallError(ErrorCode.TRANSPORT, message, unreachable=True)
    return proxy


def _is_within(host: str, network: str) -> bool:
    try:
        return ip_address(host) in ip_network(network, strict=False)
    except ValueError:
        return False


def _is_http(address: str) -> bool:
    try:
        url = URL(address)
    except ValueError:
        return False
    return url.scheme in ("http", "https") and bool(url.host)
