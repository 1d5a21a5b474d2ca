"""A Hugging Face Hub on the loopback interface, with as much of its API as the project calls."""

import base64
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

COMMIT = "1" * 40
TOKEN = "hf_madeUpForTests"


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
        path, files = unquote(urlparse(self.path).path).strip("/"), self.server.files
        if "/tree/" in path:
            repo = path.removeprefix("api/").removeprefix("models/").partition("/tree/")[0] + "/"
            names = [name.removeprefix(repo) for name in files if name.startswith(repo)]
            return self.reply(
                [{"type": "file", "path": name, "size": 1, "oid": COMMIT} for name in names]
            )
        repo, _, rest = path.partition("/resolve/")
        name = f"{repo}/{rest.partition('/')[2]}"
        if name not in files:
            return self.reply({"error": "no such file"}, 404, [("X-Error-Code", "EntryNotFound")])
        if self.command == "GET":
            self.server.downloads.append(name)
        etag = hashlib.sha256(files[name]).hexdigest()
        return self.reply(files[name], headers=[("ETag", f'"{etag}"'), ("X-Repo-Commit", COMMIT)])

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
        threading.Thread(target=self.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
