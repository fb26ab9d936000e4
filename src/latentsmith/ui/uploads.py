"""Taking the files that are dropped on a page. Nothing that is there is replaced."""

import filecmp
import os
import posixpath
import re
import secrets
from collections.abc import Callable
from itertools import count
from pathlib import Path

import anyio
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from latentsmith.captioning.plan import MAX_NAME_BYTES
from latentsmith.data import names
from latentsmith.errors import LatentsmithError, explain_os_errors
from latentsmith.files.atomic import rename, writing
from latentsmith.files.paths import check_room
from latentsmith.ui.routing import reply, whole_number
from latentsmith.ui.workspace import Workspace

MAX_BYTES = 200 * 10**6
SPARE_BYTES = 10**9  # Of the disk, which a run's checkpoints need more.
MAX_DEPTH = 10
# What some system cannot have in a name. A name that starts with a dot is hidden, and may be a program's.
UNFIT = r'(?is)^$|^\.|[. ]$|[\x00-\x1f<>:"\\|?*]|^(con|prn|aux|nul|com\d|lpt\d)(\..*)?$'


def upload(path: str, endings: tuple[str, ...], otherwise: str, may_rename: Callable[[str], bool]) -> Route:
    """A route that puts its body at `name` within `folder`, and answers with the `name` that it got.

    `otherwise` is why a file without one of the `endings` is refused.
    """

    async def endpoint(request: Request) -> Response:
        workspace, name = request.app.state.studio.workspace, request.query_params.get("name", "")
        try:
            if not names.has_suffix(name, endings):
                raise LatentsmithError(f"{name} {names.why_not_read(name, otherwise)}.")
            with explain_os_errors(f"write {name}"):
                target = _place(workspace, request.query_params.get("folder", ""), name)
                stored = await _receive(request, target, may_rename(name))
        except LatentsmithError as error:
            return reply({"error": str(error)})
        except ClientDisconnect:
            return Response(status_code=400)
        return reply({"name": posixpath.join(posixpath.dirname(name), stored.name)})

    return Route(path, endpoint, methods=["PUT"])


def _place(workspace: Workspace, folder: str, name: str) -> Path:
    parts = name.split("/")
    if len(parts) > MAX_DEPTH or any(re.search(UNFIT, p) or len(p.encode()) > MAX_NAME_BYTES - 8 for p in parts):
        raise LatentsmithError(f"{name} is not a name that every system can hold. Rename it.")
    workspace.refuse_own(parent := workspace.admit(str(workspace.admit(folder).joinpath(*parts[:-1]))))
    return parent / parts[-1]


async def _receive(request: Request, target: Path, may_rename: bool) -> Path:
    """A proxy may pass a body on in chunks, with no stated size."""
    too_large = LatentsmithError(f"{target.name} is over {MAX_BYTES // 10**6} MB. Copy it there.")
    if (size := whole_number(request.headers, "content-length")) > MAX_BYTES:
        raise too_large
    check_room(target, size + SPARE_BYTES, f"With a gigabyte to spare, {target.name}", "Make room.")
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = target.with_name(f".upload.{secrets.token_hex(4)}.partial")
    try:
        async with await anyio.open_file(scratch, "xb") as stream:
            async for chunk in request.stream():
                if await stream.tell() + len(chunk) > MAX_BYTES:
                    raise too_large
                await stream.write(chunk)
        return await run_in_threadpool(_settle, scratch, target, may_rename)
    finally:
        scratch.unlink(missing_ok=True)


def _settle(scratch: Path, target: Path, may_rename: bool) -> Path:
    """A file that is there already is not stored twice. A phone calls every photo image.jpg."""
    others = (target.with_stem(f"{target.stem}-{number}") for number in count(2))
    with writing(target.with_name("upload"), wait=True):
        while os.path.lexists(target):
            if not target.is_symlink() and filecmp.cmp(scratch, target, shallow=False):
                return target
            if not may_rename:
                raise LatentsmithError(f"{target.name} is there already, with other contents. Rename one of them.")
            target = next(others)
        rename(scratch, target)
    return target
