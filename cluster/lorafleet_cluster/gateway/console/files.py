"""Serves the page. Its files hold no data, so they need no key."""

from pathlib import Path

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

FOLDER = Path(__file__).with_name("static")
TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
POLICY = (
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "style", "img", "connect")),
    *(f"{use} 'none'" for use in ("base-uri", "form-action", "frame-ancestors", "trusted-types")),
    "require-trusted-types-for 'script'",  # the browser then refuses to parse any text as markup
)
HEADERS = {
    "content-security-policy": "; ".join(POLICY),
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-store",
}


def file_routes() -> list[Route]:
    """One for each file, so that no request's path ever reaches the file system."""
    files = {f"/console/{file.name}": file for file in FOLDER.iterdir() if file.suffix in TYPES}
    files["/console"] = files.pop("/console/index.html")
    return [_route(path, file) for path, file in files.items()]


def _route(path: str, file: Path) -> Route:
    content = file.read_bytes()

    async def send(request: Request) -> Response:
        return Response(content, headers=HEADERS, media_type=TYPES[file.suffix])

    return Route(path, send)
