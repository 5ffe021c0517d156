"""A stand-in for the Hugging Face Hub on loopback: as much of its protocol as pushing and loading use."""

import base64
import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

TOKEN = "hf_test"


def sha_of(files):
    return hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body, parts = self.rfile.read(int(self.headers["Content-Length"])), self.path.strip("/").split("/")
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.answer({"error": "Invalid credentials"}, 401)
        if parts == ["api", "repos", "create"]:
            requested = json.loads(body)
            name = f"{requested.get('organization') or 'me'}/{requested['name']}"
            is_private = requested.get("private") or requested.get("visibility") == "private"
            self.server.repositories.setdefault(name, {"files": {}, "private": is_private})
            return self.answer({"url": f"{self.server.url}/{name}"})
        if parts[-1] == "validate-yaml":
            return self.answer({})
        if parts[4] == "preupload":
            listed = json.loads(body)["files"]
            return self.answer(
                {"files": [{"path": one["path"], "uploadMode": "regular", "shouldIgnore": False} for one in listed]}
            )
        files = self.server.repositories[name := "/".join(parts[2:4])]["files"]
        for change in map(json.loads, body.splitlines()):
            if change["key"] == "file":
                files[change["value"]["path"]] = base64.b64decode(change["value"]["content"])
            elif change["key"] == "deletedFile":
                del files[change["value"]["path"]]
        return self.answer(
            {"commitOid": sha_of(files), "commitUrl": f"{self.server.url}/{name}/commit/{sha_of(files)}"}
        )

    def do_GET(self):
        parts = unquote(urlsplit(self.path).path).strip("/").split("/")
        is_api = parts[0] == "api"
        if (found := self.server.repositories.get(name := "/".join(parts[2:4] if is_api else parts[:2]))) is None:
            return self.answer({"error": "Repository not found"}, 404, {"X-Error-Code": "RepoNotFound"})
        files, sha = found["files"], sha_of(found["files"])
        tags = {path: hashlib.sha1(content).hexdigest() for path, content in files.items()}
        if not is_api:
            path = "/".join(parts[4:])
            return self.answer(files[path], headers={"ETag": f'"{tags[path]}"', "X-Repo-Commit": sha})
        if parts[4:5] == ["tree"]:
            return self.answer(
                [{"type": "file", "path": one, "size": len(files[one]), "oid": tags[one]} for one in files]
            )
        siblings = [{"rfilename": path} for path in files]
        return self.answer({"id": name, "sha": sha, "private": found["private"], "siblings": siblings})

    do_HEAD = do_GET

    def answer(self, content, status=200, headers=None):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for header in ({"Content-Length": str(len(content))} | (headers or {})).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(content * (self.command != "HEAD"))

    def log_message(self, *_):
        pass


@contextmanager
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.repositories, server.url = {}, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
