"""The console's JSON routes for the runtime and the model library.

GET  /api/runtime                    RuntimeView
POST /api/runtime/start              RuntimeView, at once; poll until `ready` or `error`
POST /api/runtime/stop               RuntimeView
POST /api/runtime/swap {model}       RuntimeView; chooses a local model and starts it
PUT  /api/runtime/settings {…}       RuntimeView; any fields of RuntimeSettings, null for the default
GET  /api/runtime/gpu[?model=ID]     GpuView
GET  /api/library                    LibraryView; poll it for the downloads' progress
GET  /api/library/search?q=TEXT      {results: [HubModel]}
POST /api/library/pull {model}       LibraryView; `hf:owner/repo[/file.gguf]`; resumes a cancelled one
POST /api/library/cancel {model}     LibraryView
POST /api/library/discard {model}    LibraryView; deletes what has arrived of a download, and forgets it
POST /api/library/remove {model}     LibraryView; `model` is a LibraryModel's `id`

A refusal is {error: {message}}, with status 400, or 502 if Hugging Face failed.
"""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from typing import Literal

import msgspec
from aiohttp import web
from msgspec import Struct
from msgspec.structs import asdict, replace

from forge.core.errors import SetupError
from forge.runtime.header import Kind
from forge.runtime.launch import Gpu, find_gpus, suggest_layers
from forge.runtime.library import LibraryModel, ModelFolder, find_model, models_folder
from forge.runtime.pull import Download, Downloads, search_hub
from forge.runtime.saved import Mode, ModelId, RuntimeSettings
from forge.runtime.server import Status
from forge.serve.bodies import BODY
from forge.serve.errors import HttpError
from forge.serve.host import HOST

_DOWNLOADS = web.AppKey("downloads", Downloads)


class RuntimeView(Struct, frozen=True):
    status: Status | Literal["checking"]
    name: str | None
    """What to ask the gateway for. None until a model is chosen."""
    endpoint: str | None
    kind: Kind | None
    model_id: str | None
    """Its `id` in the library, if it is there."""
    last_error: str | None
    """What is wrong now."""
    restarts: int
    last_crash: str | None
    settings: RuntimeSettings
    models: dict[Mode, str | None]
    """The `model` that each mode keeps."""
    models_folder: str
    """Only `forge models folder` changes it."""


class GpuView(Struct, frozen=True):
    gpus: list[Gpu]
    suggested_layers: int | None
    """For the model asked about, or the chosen one. None without a GPU or a model."""


class LibraryView(Struct, frozen=True):
    folder: str
    models: list[LibraryModel]
    downloads: list[Download]


class Named(Struct, frozen=True, forbid_unknown_fields=True):
    model: ModelId


def install(app: web.Application) -> None:
    app[_DOWNLOADS] = Downloads()
    app.cleanup_ctx.append(_watching)
    app.add_routes(
        [
            web.get("/api/runtime", _runtime),
            web.post("/api/runtime/start", _start),
            web.post("/api/runtime/stop", _stop),
            web.post("/api/runtime/swap", _swap),
            web.put("/api/runtime/settings", _settings),
            web.get("/api/runtime/gpu", _gpu),
            web.get("/api/library", _library),
            web.get("/api/library/search", _search),
            web.post("/api/library/pull", _pull),
            web.post("/api/library/cancel", _cancel),
            web.post("/api/library/discard", _discard),
            web.post("/api/library/remove", _remove),
        ]
    )


async def _watching(app: web.Application) -> AsyncIterator[None]:
    watch = asyncio.create_task(app[HOST].runtime.manager.watch())
    yield
    watch.cancel()
    await app[_DOWNLOADS].aclose()


def _json(value: object) -> web.Response:
    return web.Response(body=msgspec.json.encode(value), content_type="application/json")


def _named(request: web.Request) -> str:
    return msgspec.json.decode(request[BODY], type=Named).model


async def _runtime(request: web.Request) -> web.Response:
    host = request.app[HOST]
    runtime = host.runtime
    status, error = await runtime.condition()
    endpoint, server = runtime.endpoint, runtime.manager.server
    folder = models_folder()
    model = find_model(endpoint.runtime.model) if endpoint and endpoint.runtime else None
    is_listed = model is not None and model.path.is_relative_to(folder)
    view = RuntimeView(
        status=status,
        name=endpoint.models[0] if endpoint and endpoint.models else None,
        endpoint=endpoint.id if endpoint else None,
        kind=await asyncio.to_thread(server.kind) if server else None,
        model_id=model.path.relative_to(folder).as_posix() if model and is_listed else None,
        last_error=error and host.scrub(error),
        restarts=server.crashes if server else 0,
        last_crash=host.scrub(server.last_crash) if server and server.last_crash else None,
        settings=runtime.settings,
        models={"local": runtime.model_of("local"), "remote": runtime.model_of("remote")},
        models_folder=str(folder),
    )
    return _json(view)


async def _start(request: web.Request) -> web.Response:
    await request.app[HOST].runtime.require_local().start()
    return await _runtime(request)


async def _stop(request: web.Request) -> web.Response:
    # A caller who leaves must not leave it half stopped.
    await asyncio.shield(request.app[HOST].runtime.require_local().stop())
    return await _runtime(request)


async def _swap(request: web.Request) -> web.Response:
    model = _named(request)
    _change(request, replace(request.app[HOST].runtime.settings, mode="local", model=model))
    return await _start(request)


async def _settings(request: web.Request) -> web.Response:
    given = msgspec.json.decode(request[BODY], type=dict[str, str | int | float | bool | None])
    if "models_folder" in given:
        raise HttpError(
            400, "only 'forge models folder PATH' changes the models folder", param="models_folder"
        )
    runtime = request.app[HOST].runtime
    settings = msgspec.convert(asdict(runtime.settings) | given, RuntimeSettings)
    _change(
        request, settings if "model" in given else replace(settings, model=runtime.model_of(settings.mode))
    )
    return await _runtime(request)


def _change(request: web.Request, settings: RuntimeSettings) -> None:
    with _reporting_disk_faults():
        request.app[HOST].runtime.change(settings)


@contextmanager
def _reporting_disk_faults() -> Iterator[None]:
    try:
        yield
    except SetupError as error:
        raise HttpError(500, str(error)) from None


async def _gpu(request: web.Request) -> web.Response:
    endpoint = request.app[HOST].runtime.endpoint
    source = endpoint.runtime.model if endpoint and endpoint.runtime else None
    if wanted := request.query.get("model"):
        library = await asyncio.to_thread(ModelFolder)
        source = library.source(library.find(wanted))
    gpus = await asyncio.to_thread(find_gpus)
    return _json(GpuView(gpus, suggest_layers(gpus, find_model(source) if source else None)))


async def _library(request: web.Request) -> web.Response:
    library, downloads = await request.app[_DOWNLOADS].listing()
    return _json(LibraryView(str(library.folder), library.models, downloads))


async def _search(request: web.Request) -> web.Response:
    return _json({"results": await search_hub(request.query.get("q", ""))})


async def _pull(request: web.Request) -> web.Response:
    request.app[_DOWNLOADS].begin(_named(request))
    return await _library(request)


async def _cancel(request: web.Request) -> web.Response:
    await request.app[_DOWNLOADS].cancel(_named(request))
    return await _library(request)


async def _discard(request: web.Request) -> web.Response:
    with _reporting_disk_faults():
        await request.app[_DOWNLOADS].discard(_named(request))
    return await _library(request)


async def _remove(request: web.Request) -> web.Response:
    with _reporting_disk_faults():
        request.app[HOST].runtime.remove(_named(request))
    return await _library(request)
