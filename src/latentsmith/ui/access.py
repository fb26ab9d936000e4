"""Who may use the server: a browser that has its token, under one of its own names, from one of its own pages."""

import ipaddress
import os
import secrets
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from xxhash import xxh3_64_hexdigest

from latentsmith.errors import explain_os_errors
from latentsmith.files.atomic import atomic
from latentsmith.files.paths import cache_home
from latentsmith.ui.pages import render

COOKIE_SECONDS = 365 * 24 * 3600
UNFRAMED = "frame-ancestors 'none'"
HEADERS = {  # A response may bring its own.
    "Content-Security-Policy": f"default-src 'self'; base-uri 'none'; form-action 'self'; {UNFRAMED}",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "private, no-cache",
}


def token_for(folder: Path, is_new: bool) -> str:
    """It outlasts the server, so that an open page does. It is kept apart from the folder, which may be shared."""
    path = cache_home() / "ui" / f"{xxh3_64_hexdigest(os.fsencode(folder))}.token"
    with explain_os_errors(f"keep the token in {path}"):
        if is_new or not path.is_file() or not path.read_text().strip():
            with atomic(path) as scratch:
                scratch.touch(0o600)
                scratch.write_text(secrets.token_urlsafe(24))
        return path.read_text().strip()


class Gate:
    """`is_open` says that it listens beyond loopback. Then any IP address is its own, since none can be rebound."""

    def __init__(self, app: ASGIApp, token: str, names: Iterable[str], proxies: Iterable[str], is_open: bool) -> None:
        self._app, self._token, self._is_open = app, token, is_open
        self._proxies = set(map(_host_name, proxies)) - {""}
        self._names = self._proxies | {name.lower() for name in names if name}
        self._cookie = f"latentsmith-{xxh3_64_hexdigest(token.encode())[:8]}"  # A host's ports share their cookies.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                for name, value in HEADERS.items():
                    MutableHeaders(scope=message).setdefault(name, value)
            await send(message)

        answer = self._in_place_of_a_page(Request(scope)) if scope["type"] == "http" else None
        await (answer or self._app)(scope, receive, with_headers)

    def _in_place_of_a_page(self, request: Request) -> Response | None:
        host, origin = request.headers.get("host", ""), request.headers.get("origin")
        if not self._is_own(name := _host_name(host)):
            advice = f"If that is this machine or its proxy, start it with --allow-host {name}."
            return PlainTextResponse(f"latentsmith does not answer to {name!r}. {advice}", 403)
        is_read = request.method in ("GET", "HEAD")
        if not (is_read if origin is None else self._is_same_site(origin, host)):
            return PlainTextResponse("This came from another site's page. For a proxy, give --allow-host.", 403)
        if is_read and self._matches(request.query_params.get("token")):
            rest = request.url.remove_query_params("token")
            entered = RedirectResponse(f"/{rest.path.lstrip('/')}?{rest.query}".removesuffix("?"), 303)
            entered.set_cookie(self._cookie, self._token, COOKIE_SECONDS, httponly=True, samesite="lax")
            return entered
        if self._matches(request.cookies.get(self._cookie)) or request.scope["path"].startswith("/static/"):
            return None
        return HTMLResponse(render("locked.html", is_wrong="token" in request.query_params), 401)

    def _matches(self, given: str | None) -> bool:
        return secrets.compare_digest((given or "").strip().encode(errors="replace"), self._token.encode())

    def _is_own(self, name: str) -> bool:
        with suppress(ValueError):
            if ipaddress.ip_address(name).is_loopback or self._is_open:
                return True
        return name in self._names

    def _is_same_site(self, origin: str, host: str) -> bool:
        """A proxy may have put its own Host in place of the browser's."""
        name = _host_name(origin)
        return origin.partition("://")[2].lower() == host.lower() or name in self._proxies - {_host_name(host)}


def _host_name(address: str) -> str:
    """Of a URL, or of a host with its port."""
    with suppress(ValueError):
        return urlsplit(address if "://" in address else f"//{address}").hostname or ""
    return ""
