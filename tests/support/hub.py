"""A Hub on loopback, for the real client library to talk to."""

import hashlib
import json
import re
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "c0ffee" + "0" * 34


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.reset()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def reset(self):
        self.models, self.gated, self.downloaded, self.is_up = {}, set(), [], True
        self.peeked = 0  # Bytes that were read in ranges.


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        hub = self.server
        if not hub.is_up:
            return  # Hang up without an answer.
        match = re.match(r"/(?:api/models/)?([^/]+/[^/]+)(?:/resolve/\w+/(.+))?", unquote(urlsplit(self.path).path))
        repo, file = match.groups()
        if repo not in hub.models:
            self.answer(404, b"", {"X-Error-Code": "RepoNotFound"})
        elif file is None:
            files = [path for path in hub.models[repo].rglob("*") if path.is_file()]
            siblings = [self.describe(path, hub.models[repo]) for path in files]
            self.answer(200, json.dumps({"id": repo, "sha": COMMIT, "siblings": siblings}).encode(), {})
        elif repo in hub.gated:
            self.answer(401, b"", {"X-Error-Code": "GatedRepo"})
        else:
            data = (hub.models[repo] / file).read_bytes()
            if wanted := re.fullmatch(r"bytes=0-(\d+)", self.headers.get("Range", "")):
                hub.peeked += len(part := data[: int(wanted[1]) + 1])
                self.answer(206, part, {})
                return
            hub.downloaded += [file] * (self.command == "GET")
            self.answer(200, data, {"X-Repo-Commit": COMMIT, "ETag": f'"{hashlib.sha256(data).hexdigest()}"'})

    do_HEAD = do_GET

    def describe(self, path, root):
        data = path.read_bytes()
        lfs = {"sha256": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 130}
        return {"rfilename": path.relative_to(root).as_posix(), "size": len(data)} | (
            {"lfs": lfs} if path.suffix == ".safetensors" else {}
        )

    def answer(self, status, body, headers):
        self.send_response(status)
        for name, value in (
            headers | {"Content-Length": len(body), "X-HF-Warning": f"{uuid.uuid4()}; Log in."}
        ).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)
