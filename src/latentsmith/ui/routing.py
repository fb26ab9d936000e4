"""From a screen's functions to routes. A page only reads, and whatever changes something is an action."""

import json
import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from starlette.concurrency import run_in_threadpool
from starlette.datastructures import QueryParams
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route

from latentsmith.errors import LatentsmithError, explain_os_errors
from latentsmith.events.jobs import only_to
from latentsmith.ui.pages import render, without_tokens
from latentsmith.ui.studio import Studio

MAX_FORM_BYTES = 8 * 10**6  # A caption of the largest size, and what it was, when they are encoded.
# Seconds between a page's looks at the files. The first is for what is soon over, and the second for a run's steps,
# which each look slows if they are on the CPU.
BUSY_POLL, IDLE_POLL = 2, 4
Reply = Mapping[str, Any]  # Any of `message`, `error`, an address to `go` to, and `anew` to begin another visit.


@dataclass(frozen=True)
class Asked:
    """`query` is the page's, for its actions too. `visit` stays the same from its loading until it is left."""

    request: Request
    query: QueryParams
    form: QueryParams
    visit: str

    def show(self, template: str, code: int = 200, poll: float = 0, **facts: Any) -> Response:
        """With a `poll`, the page asks for itself again after so many seconds. It does anyway while a job lives."""
        studio: Studio = self.request.app.state.studio
        live = [job for job in studio.jobs.all() if job.is_live]
        shared = {"workspace": studio.workspace, "shown": studio.workspace.shown, "query": self.query}
        queued = sum(bool(job.spec.queue) for job in live)
        poll = poll or (IDLE_POLL if live else 0)
        return HTMLResponse(render(template, **shared, visit=self.visit, poll=poll, queued=queued, **facts), code)


def reply(answer: Reply) -> Response:
    status = 400 if "error" in answer else 200
    return Response(without_tokens(json.dumps(answer)), status, media_type="application/json")


def page(path: str, handler: Callable[[Studio, Asked], Response]) -> Route:
    def endpoint(request: Request) -> Response:
        asked = asked_in(request)
        try:
            with only_to(), explain_os_errors("read that"):
                return handler(request.app.state.studio, asked)
        except LatentsmithError as error:
            return asked.show("error.html", 400, message=str(error))

    return Route(path, endpoint)


def action(path: str, handler: Callable[[Studio, Asked], Reply]) -> Route:
    def answer(request: Request, body: bytes) -> Response:
        try:
            with only_to(), explain_os_errors("do that"):
                return reply(handler(request.app.state.studio, asked_in(request, body)))
        except LatentsmithError as error:
            return reply({"error": str(error)})

    async def endpoint(request: Request) -> Response:
        return await run_in_threadpool(answer, request, await request.body())

    return Route(path, endpoint, methods=["POST"], max_body_size=MAX_FORM_BYTES)


def asked_in(request: Request, body: bytes = b"") -> Asked:
    visit = request.headers.get("x-visit") or secrets.token_hex(8)
    return Asked(request, request.query_params, QueryParams(body), visit)


def whole_number(given: Mapping[str, str], name: str) -> int:
    """0 if it is blank."""
    if not (text := given.get(name) or "0").isdecimal() or len(text) > 18:
        raise LatentsmithError(f"{name} = {text!r:.40}: it should be a whole number.")
    return int(text)
