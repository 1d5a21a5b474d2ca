"""A Hugging Face Hub on the loopback interface, with as much of its API as the project calls."""

import base64
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

import pytest

COMMIT = "1" * 40
TOKEN = "hf_madeUpForTests"


def git_hash(data):
    return hashlib.sha1(f"blob {len(data)}\0".encode() + data).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, body, status=200, headers=()):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in [("Content-Length", len(body)), *headers]:
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[: len(body) // 2] if self.server.breaks_off else body)

    def do_GET(self):
        path, files = urlparse(self.path).path.strip("/"), self.server.files
        if self.server.status:
            code = [("X-Error-Code", "GatedRepo")] * (self.server.status in (401, 403))
            return self.reply({"error": "not now"}, self.server.status, code)
        # A file of another revision than main is kept as `repo@revision/name`.
        parts = re.fullmatch(r"(?:api/(?:models/)?)?(.*?)/(tree|resolve)/([^/]*)/?(.*)", path)
        repo, action, revision, name = map(unquote, parts.groups())
        repo += "/" if revision == "main" else f"@{revision}/"
        commit = [("X-Repo-Commit", hashlib.sha1(repo.encode()).hexdigest())]
        if action == "tree":
            return self.reply(
                [
                    {
                        "type": "file",
                        "path": path[len(repo) :],
                        "size": len(data),
                        "oid": git_hash(data),
                    }
                    for path, data in files.items()
                    if path.startswith(repo + name)
                ]
            )
        if (name := repo + name) not in files:
            headers = [("X-Error-Code", "EntryNotFound"), *commit] * (not self.server.is_mirror)
            return self.reply({"error": "no such file"}, 404, headers)
        if self.command == "GET":
            self.server.downloads.append(name)
        etag = hashlib.sha256(files[name]).hexdigest()
        return self.reply(files[name], headers=[("ETag", f'"{etag}"'), *commit])

    do_HEAD = do_GET

    def do_POST(self):
        path, body = urlparse(self.path).path, self.rfile.read(int(self.headers["Content-Length"]))
        if path == "/api/validate-yaml":
            return self.reply({})
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.reply({"error": "Invalid credentials"}, 401)
        if path == "/api/repos/create":
            repo = json.loads(body)
            return self.reply({"url": f"{self.server.url}/{repo['organization']}/{repo['name']}"})
        if "/preupload/" in path:
            files = json.loads(body)["files"]
            return self.reply(
                {
                    "files": [
                        {"path": f["path"], "uploadMode": "regular", "shouldIgnore": False}
                        for f in files
                    ]
                }
            )
        repo = path.removeprefix("/api/models/").partition("/commit/")[0]
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "deletedFile":
                del self.server.files[f"{repo}/{line['value']['path']}"]
            elif line["key"] == "file":
                self.server.files[f"{repo}/{line['value']['path']}"] = base64.b64decode(
                    line["value"]["content"]
                )
        return self.reply(
            {"commitUrl": f"{self.server.url}/{repo}/commit/{COMMIT}", "commitOid": COMMIT}
        )


class StandInHub(ThreadingHTTPServer):
    def __init__(self, home):
        super().__init__(("127.0.0.1", 0), Handler)
        self.files, self.downloads, self.breaks_off = {}, [], False
        self.is_mirror = False  # whose 404 has no headers
        self.status = None  # with which every read fails
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.env = {
            "HF_ENDPOINT": self.url,
            "HF_HOME": str(home),
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_TOKEN": TOKEN,
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_XET": "1",
        }

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


@pytest.fixture
def hub_here(hub_server, monkeypatch):
    """The stand-in, for this very process, whose client has already read its environment."""
    from huggingface_hub import constants
    from huggingface_hub.utils import _http

    home = hub_server.env["HF_HOME"]
    settings = {
        "ENDPOINT": hub_server.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": hub_server.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": f"{home}/hub",
        "HF_ASSETS_CACHE": f"{home}/assets",
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_XET": True,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setattr(_http.time, "sleep", lambda _: None)  # between the client's retries
    return hub_server
