"""The web console's files. They hold no data: each page asks the API for its own."""

from pathlib import Path

from aiohttp import web

from forge.results import report

STATIC = Path(__file__).with_name("static")
# Not `mimetypes`: a browser refuses a module whose type the system's table has wrong.
TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; base-uri 'none'; object-src 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "X-DNS-Prefetch-Control": "off",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


def install(app: web.Application, home: str = "index.html") -> None:
    files = {
        path.name: path for path in (*STATIC.iterdir(), *report.STATIC.iterdir()) if path.suffix in TYPES
    }

    async def send(request: web.Request) -> web.FileResponse:
        if not (path := files.get(request.match_info.get("name", home))):
            raise web.HTTPNotFound
        return web.FileResponse(
            path, headers=HEADERS | {"Content-Type": f"{TYPES[path.suffix]}; charset=utf-8"}
        )

    app.router.add_get("/", send)
    app.router.add_get("/static/{name}", send)
