"""The console's chat routes. store/chat_records.py and chat/events.py give the JSON.

GET    /api/choices               Choices
GET    /api/chats                 [Chat], newest first
POST   /api/chats                 201 Chat
GET    /api/chats/{id}            {chat: Chat, messages: [ChatMessage]}
PATCH  /api/chats/{id}            ChatChange -> Chat
DELETE /api/chats/{id}            204
POST   /api/chats/{id}/messages   Prompt -> one ChatEvent a line; closing the request stops the reply
POST   /api/chats/new/messages    The same, in a new chat
DELETE /api/chats/{id}/messages/{question}   204; its reply goes too
GET    /api/memories              [Memory]
POST   /api/memories              Fact -> 201 Memory; it replaces one with the same key, unless ?replace=false
PUT    /api/memories/{id}         Fact -> Memory
DELETE /api/memories/{id}         204

A refusal is 400, 404, 409 or 500, with {error: {message}}.
"""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial

from aiohttp import web
from msgspec import DecodeError, json

from forge.chat.rendering import LiveHtml, with_html
from forge.chat.turn import Turn
from forge.core.errors import CallError, ForgeError, UsageError
from forge.serve.bodies import BODY
from forge.serve.catalogue import choices
from forge.serve.host import HOST
from forge.store.chat_records import ChatChange, Fact, Prompt
from forge.store.chats import ChatStore, Conflict, NotFound, off_loop

Handler = Callable[[web.Request, ChatStore], Awaitable[web.StreamResponse]]
_STATUSES = ((NotFound, 404), (Conflict, 409), (UsageError, 400))


def install(app: web.Application) -> None:
    chat, memory = r"/api/chats/{id:\d{1,18}}", r"/api/memories/{id:\d{1,18}}"
    for method, path, handler in (
        ("GET", "/api/choices", _choices),
        ("GET", "/api/chats", _chats),
        ("POST", "/api/chats", _begin),
        ("GET", chat, _chat),
        ("PATCH", chat, _change),
        ("DELETE", chat, _delete),
        ("POST", f"{chat}/messages", _reply),
        ("POST", "/api/chats/new/messages", _reply),
        ("DELETE", rf"{chat}/messages/{{question:\d{{1,18}}}}", _remove),
        ("GET", "/api/memories", _memories),
        ("POST", "/api/memories", _remember),
        ("PUT", memory, _revise),
        ("DELETE", memory, _forget),
    ):
        app.router.add_route(method, path, partial(_handle, handler))


async def _handle(handler: Handler, request: web.Request) -> web.StreamResponse:
    config = request.app[HOST].config
    try:
        return await handler(request, ChatStore(config.store_folder))
    except ForgeError as error:
        status = next((status for kind, status in _STATUSES if isinstance(error, kind)), 500)
        return _json({"error": {"message": config.settings.scrub(str(error))}}, status)


def _json(value: object, status: int = 200) -> web.Response:
    return web.Response(body=json.encode(value), status=status, content_type="application/json")


def _body[T](request: web.Request, kind: type[T]) -> T:
    try:
        return json.decode(request[BODY], type=kind)
    except (DecodeError, UnicodeError) as error:
        raise UsageError(f"bad request: {error}") from None


def _id(request: web.Request) -> int:
    return int(request.match_info["id"])


async def _choices(request: web.Request, store: ChatStore) -> web.Response:
    return _json(await choices(request.app[HOST].config, request.app[HOST].calls))


async def _chats(request: web.Request, store: ChatStore) -> web.Response:
    return _json(await off_loop(store.chats))


async def _begin(request: web.Request, store: ChatStore) -> web.Response:
    return _json(await off_loop(store.begin), 201)


async def _chat(request: web.Request, store: ChatStore) -> web.Response:
    chat, messages = await off_loop(store.chat, _id(request)), await off_loop(store.messages, _id(request))
    return _json({"chat": chat, "messages": await asyncio.to_thread(list, map(with_html, messages))})


async def _change(request: web.Request, store: ChatStore) -> web.Response:
    return _json(await off_loop(store.change, _id(request), _body(request, ChatChange)))


async def _delete(request: web.Request, store: ChatStore) -> web.Response:
    await off_loop(store.delete, _id(request))
    return web.Response(status=204)


async def _remove(request: web.Request, store: ChatStore) -> web.Response:
    await off_loop(store.remove, _id(request), int(request.match_info["question"]))
    return web.Response(status=204)


async def _reply(request: web.Request, store: ChatStore) -> web.StreamResponse:
    host, prompt, live = request.app[HOST], _body(request, Prompt), LiveHtml()
    try:
        await host.admission.check(prompt.model or None)
    except CallError as error:
        raise UsageError(error.message) from None
    chat = _id(request) if "id" in request.match_info else None
    turn = Turn(host.config, host.calls, chat, prompt, live.add)
    response = web.StreamResponse(headers={"Content-Type": "application/x-ndjson"})
    # The reply never waits for the client, so a slow one holds no slot.
    replying = asyncio.create_task(turn.run())
    try:
        async for events in live.batches(replying):
            await response.prepare(request)  # Not sooner: until the first event, it may be refused.
            await response.write(json.Encoder().encode_lines(events))
    except ConnectionError:
        pass
    finally:
        replying.cancel()
        await asyncio.wait([replying])
    return response


async def _memories(request: web.Request, store: ChatStore) -> web.Response:
    return _json(await off_loop(store.memories))


async def _remember(request: web.Request, store: ChatStore) -> web.Response:
    fact, may_replace = _body(request, Fact), request.query.get("replace") != "false"
    return _json(await off_loop(store.remember, fact, may_replace), 201)


async def _revise(request: web.Request, store: ChatStore) -> web.Response:
    return _json(await off_loop(store.revise, _id(request), _body(request, Fact)))


async def _forget(request: web.Request, store: ChatStore) -> web.Response:
    await off_loop(store.forget, _id(request))
    return web.Response(status=204)
