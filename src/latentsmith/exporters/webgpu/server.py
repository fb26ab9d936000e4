"""Serves one folder on loopback, as a static host would."""

import os
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from http import HTTPStatus
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, BinaryIO

from latentsmith.errors import LatentsmithError

LOOPBACK = "127.0.0.1"
ANY_PORT = 0
USUAL_PORTS = (8000, ANY_PORT)  # A browser keeps its cache by port, so one is preferred.
# Named here, since some systems' own tables call JavaScript plain text, which a browser will not run as a module.
TYPES = {".js": "text/javascript", ".css": "text/css", ".json": "application/json", ".wgsl": "text/plain"}


class _Handler(SimpleHTTPRequestHandler):
    def send_head(self) -> BinaryIO | None:
        """A foreign Host is another site's name that was pointed at this machine, to read the model from a page."""
        if self.headers.get("Host", LOOPBACK).partition(":")[0] not in (LOOPBACK, "localhost"):
            self.send_error(HTTPStatus.FORBIDDEN)
        elif not self._names_a_file_inside():
            self.send_error(HTTPStatus.NOT_FOUND)
        else:
            return super().send_head()
        return None

    def _names_a_file_inside(self) -> bool:
        try:
            path = Path(self.translate_path(self.path))
            path = (path / "index.html" if path.is_dir() else path).resolve()
            return path.is_file() and path.is_relative_to(self.directory)
        except (OSError, ValueError):
            return False

    def guess_type(self, path: str | os.PathLike[str]) -> str:
        return TYPES.get(Path(path).suffix) or super().guess_type(path)

    def end_headers(self) -> None:
        self.send_header("Cache-Control", "no-cache")  # The next export may be served at this very address.
        super().end_headers()

    def parse_request(self) -> bool:
        is_parsed = super().parse_request()
        if is_parsed:
            del self.headers["If-Modified-Since"]  # Nor need its files be newer than this one's.
        return is_parsed

    def log_message(self, format: str, *arguments: Any) -> None:
        return


class _Server(ThreadingHTTPServer):
    request_queue_size = 64  # A page asks for its modules and kernels all at once.

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), ConnectionError):  # That is only a cancelled download.
            super().handle_error(request, client_address)


@contextmanager
def serving(folder: Path, ports: Sequence[int] = (ANY_PORT,)) -> Iterator[str]:
    """Yields the folder's URL, on the first of `ports` that is free."""
    with _listen(folder, ports) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http://{LOOPBACK}:{server.server_port}/"
        finally:
            server.shutdown()


def _listen(folder: Path, ports: Sequence[int]) -> _Server:
    try:
        return _Server((LOOPBACK, ports[0]), partial(_Handler, directory=str(folder.resolve())))
    except (OSError, OverflowError) as error:
        if ports[1:]:
            return _listen(folder, ports[1:])
        raise LatentsmithError(f"Cannot listen on port {ports[0]}: {error}. Choose another with --port.") from error
