"""A Hub on loopback that takes uploads from the real client library, with a token of its own."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

TOKEN = "hf_stand_in_token"
LARGE = (".safetensors", ".png", ".bin")  # These go through Git LFS.
NEW_SPACE = {
    "README.md": b"---\ntitle: New\nsdk: static\n---\n",
    "index.html": b"<h1>Welcome to your static Space!</h1>",
    "style.css": b"body {}",
}


class WritableHub(ThreadingHTTPServer):
    """`received` has the body of every request. A request whose path ends in `failing` gets an error.

    A Space is in `repos` as spaces/USER/NAME.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), UploadHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.blobs, self.received, self.failing = {}, {}, [], None
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def add(self, name, private, files=(), sdk=None):
        self.repos[name] = SimpleNamespace(private=private, files=dict(files), commits=0, sdk=sdk, titles=["initial"])


@contextmanager
def in_place_of_the_hub(monkeypatch, folder):
    with WritableHub() as server:
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", server.url)
        files = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", files)
        monkeypatch.setattr("huggingface_hub.constants.HF_TOKEN_PATH", str(folder / "no token"))
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        monkeypatch.delenv("HUGGING_FACE_HUB_TOKEN", raising=False)
        yield server
        server.shutdown()


def head_of(repo):
    return f"{repo.commits + 1:040x}"


def sibling(name, data):
    entry = {"rfilename": name, "size": len(data), "blobId": hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()}
    lfs = {"sha256": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 130}
    return entry | ({"lfs": lfs, "blobId": "0" * 40} if name.endswith(LARGE) else {})


class UploadHandler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.received.append(body := self.rfile.read(int(self.headers.get("Content-Length", 0))))
        named = re.match(r"/(?:api/(?:models/)?)?((?:spaces/)?[^/]+/[^/]+?)(?:\.git)?(?:/(.*))?$", path)
        name, rest = named.groups("") if named else ("", "")
        repo = hub.repos.get(name)
        is_open = repo and not repo.private and rest.startswith("resolve/")
        if hub.failing and path.endswith(hub.failing):
            self.answer(400, {"error": "The disk is on fire"})
        elif path.startswith("/blobs/"):  # A signed address, which takes no token.
            hub.blobs[hashlib.sha256(body).hexdigest()] = body
            self.answer(200, {})
        elif self.headers.get("Authorization") != f"Bearer {TOKEN}" and not is_open:
            self.answer(401, {"error": "Invalid credentials in Authorization header"})
        elif path == "/api/repos/create":
            self.create(json.loads(body))
        elif path == "/api/validate-yaml":
            self.answer(200, {})
        elif repo is None:
            self.answer(404, {"error": "Repository not found"}, {"X-Error-Code": "RepoNotFound"})
        elif rest.startswith("preupload/"):
            names = [each["path"] for each in json.loads(body)["files"]]
            modes = [{"path": n, "uploadMode": "lfs" if n.endswith(LARGE) else "regular"} for n in names]
            self.answer(200, {"files": [each | {"shouldIgnore": False} for each in modes]})
        elif rest == "info/lfs/objects/batch":
            wanted = json.loads(body)["objects"]
            places = [each | {"actions": {"upload": {"href": f"{hub.url}/blobs/{each['oid']}"}}} for each in wanted]
            self.answer(200, {"transfer": "basic", "objects": places})
        elif rest.startswith("commits/"):
            facts = {"id": head_of(repo), "authors": [], "date": "2026-01-01T00:00:00.000Z", "message": ""}
            self.answer(200, [facts | {"title": title} for title in reversed(repo.titles)])
        elif rest.startswith("commit/"):
            self.commit(name, repo, [json.loads(line) for line in body.splitlines()])
        elif rest.startswith("resolve/"):
            if (data := repo.files.get(rest.split("/", 2)[2])) is None:
                self.answer(404, {}, {"X-Error-Code": "EntryNotFound"})
            else:
                headers = {"X-Repo-Commit": head_of(repo), "ETag": hashlib.sha256(data).hexdigest()}
                self.answer(200, data, headers | {"Access-Control-Allow-Origin": "*"})
        else:
            siblings = [sibling(*each) for each in repo.files.items()]
            facts = {"id": name.removeprefix("spaces/"), "sha": head_of(repo), "private": repo.private}
            self.answer(200, facts | {"siblings": siblings} | ({"sdk": repo.sdk} if repo.sdk else {}))

    do_HEAD = do_POST = do_PUT = do_GET

    def create(self, asked):
        is_space = asked.get("type") == "space"
        hub, name = self.server, f"{'spaces/' * is_space}{asked['organization']}/{asked['name']}"
        if asked["organization"] != "me":
            self.answer(403, {"error": "You don't have the rights to create a model under that namespace"})
            return
        if not (exists := name in hub.repos):
            hub.add(name, asked.get("visibility") == "private", NEW_SPACE if is_space else (), asked.get("sdk"))
        self.answer(409 if exists else 200, {"url": f"{hub.url}/{name}"})

    def commit(self, name, repo, lines):
        assert lines[0]["value"]["parentCommit"] == head_of(repo)
        for kind, value in (each.values() for each in lines[1:]):
            if kind == "deletedFile":
                del repo.files[value["path"]]
                continue
            data = self.server.blobs[value["oid"]] if kind == "lfsFile" else base64.b64decode(value["content"])
            repo.files[value["path"]] = data
        repo.commits += 1
        repo.titles.append(lines[0]["value"]["summary"])
        self.answer(200, {"commitUrl": f"{self.server.url}/{name}/commit/{head_of(repo)}", "commitOid": head_of(repo)})

    def answer(self, status, content, headers=None):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), "Content-Type": "application/json", **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)
