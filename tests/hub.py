"""A hub on the loopback address, for the real clients. A repository is a list of folders, and `main` is the last."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

FILE = re.compile(r"/(?:datasets/)?(?P<name>[^/]+/[^/]+)/resolve/(?P<revision>[^/]+)/(?P<path>.+)")
API = re.compile(r"/api/\w+/(?P<name>[^/]+/[^/]+)(?:/(?P<kind>[\w-]+)/(?P<revision>[^/]+)/?(?P<path>.*))?")


def commit_of(folder):
    return hashlib.sha1(str(folder).encode()).hexdigest()


@contextmanager
def serving(repositories):
    """Yields the address, for HF_ENDPOINT."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            path = unquote(urlsplit(self.path).path)
            asked = API.fullmatch(path) or FILE.fullmatch(path)
            commits = {commit_of(folder): folder for folder in repositories.get(asked and asked["name"], ())}
            if not commits:
                return self.answer(404, b"", {"X-Error-Code": "RepoNotFound"})
            commit = asked["revision"] if asked["revision"] in commits else list(commits)[-1]
            files, headers = {file.name: file for file in commits[commit].iterdir()}, {"X-Repo-Commit": commit}
            if asked["path"] and asked["path"] not in files:
                return self.answer(404, b"", headers | {"X-Error-Code": "EntryNotFound"})
            if asked.re is FILE:
                content = files[asked["path"]].read_bytes()
                return self.answer(200, content, headers | {"ETag": hashlib.sha1(content).hexdigest()})
            listing = [{"type": "file", "path": n, "size": f.stat().st_size, "oid": commit} for n, f in files.items()]
            info = {"id": asked["name"], "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            return self.answer(200, json.dumps(listing if asked["kind"] in ("tree", "paths-info") else info).encode())

        do_HEAD = do_POST = do_GET

        def answer(self, status, content, headers=None):
            self.send_response(status)
            for name, value in {**(headers or {}), "Content-Length": len(content)}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else content)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
