"""Starting the server: its folders, its socket and its links."""

import ipaddress
import logging
import mimetypes
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil
import uvicorn
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.routing import Mount
from starlette.staticfiles import StaticFiles

from latentsmith.errors import LatentsmithError
from latentsmith.events.jobs import note
from latentsmith.exporters.webgpu.server import ANY_PORT, TYPES
from latentsmith.ui.access import Gate, token_for
from latentsmith.ui.screens import compare, dataset, datasets, images, jobs, machine, new_run, runs, ship
from latentsmith.ui.settings import USUAL_PORT, UiSettings
from latentsmith.ui.studio import Studio
from latentsmith.ui.workspace import Workspace

SCREENS = (datasets, dataset, new_run, runs, compare, ship, machine, jobs, images)
MAX_ADDRESS_BYTES = 2**21  # A new run's settings are in its page's address, and a job file may have a megabyte.


def serve(settings: UiSettings, announce: Callable[[list[str]], None]) -> None:
    workspace = Workspace.of(settings)
    os.chdir(workspace.folder)  # So that a relative path means to the server what it does to a job.
    ports = [USUAL_PORT, ANY_PORT] if settings.port is None else [settings.port]
    with _listen(settings.host, ports) as listener, suppress(KeyboardInterrupt):
        address, port = listener.getsockname()[:2]
        is_open, token = not ipaddress.ip_address(address).is_loopback, token_for(workspace.folder, settings.new_token)
        names = {"localhost", settings.host, *[socket.gethostname()] * is_open}
        studio = Studio(workspace)
        studio.describe_machine()
        for ending, kind in TYPES.items():
            mimetypes.add_type(kind, ending)
        routes = [route for screen in SCREENS for route in screen.ROUTES]
        app = Starlette(
            routes=[*routes, Mount("/static", StaticFiles(directory=Path(__file__).with_name("static")))],
            middleware=[Middleware(Gate, token=token, names=names, proxies=settings.allow_host, is_open=is_open)],
        )
        app.state.studio = studio
        config = uvicorn.Config(
            app,
            log_level="error",  # A line for each request would have the token.
            ws="none",
            http="h11",
            h11_max_incomplete_event_size=MAX_ADDRESS_BYTES,
            timeout_graceful_shutdown=2,
        )
        server = uvicorn.Server(config)
        # A download that Ctrl-C cuts short would be logged as a fault.
        logging.getLogger("uvicorn.error").addFilter(lambda _: not server.should_exit)
        if is_open:
            note("Other machines can connect, and nothing is encrypted. Over the internet, use SSH or an HTTPS proxy.")
        announce([f"http://{each}:{port}/?token={token}" for each in _addresses(address)])
        server.run([listener])


def _listen(host: str, ports: list[int]) -> socket.socket:
    try:
        listener = socket.create_server((host, ports[0]), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        if ports[1:]:
            return _listen(host, ports[1:])
        cause = (error.strerror or str(error)).partition(" (while")[0]
        raise LatentsmithError(f"Cannot listen on {host}:{ports[0]}: {cause}. Change --port or --host.") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Or each answer waits 40 ms for an acknowledgement.
    return listener


def _addresses(address: str) -> list[str]:
    """By which a browser reaches it, with this machine's own first."""
    if address != "0.0.0.0":
        return [f"[{address}]".replace("[::]", "[::1]") if ":" in address else address]
    found = (each.address for card in psutil.net_if_addrs().values() for each in card if each.family == socket.AF_INET)
    return list(dict.fromkeys(["127.0.0.1", *found]))
