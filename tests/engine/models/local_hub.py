"""As much of Hugging Face's HTTP API as listing and downloading a repo needs."""

import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Event, Thread
from urllib.parse import unquote, urlsplit

COMMIT = "c0ffee" + "0" * 34
LISTING = re.compile(r"/api/models/(?P<repo>[^/]+/[^/]+)/revision/(?P<revision>[^/]+)")
FILE = re.compile(r"/(?P<repo>[^/]+/[^/]+)/resolve/(?P<revision>[^/]+)/(?P<file>.+)")


class LocalHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}
        self.branches = {"main": COMMIT}
        self.stalled = set()
        """Files of which only the first half is sent."""
        self.closing = Event()
        self.gated = set()
        self.requests = 0
        self.downloads = []
        Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def server_close(self):
        self.closing.set()
        self.shutdown()
        super().server_close()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests += 1
        path = unquote(urlsplit(self.path).path)
        match = LISTING.fullmatch(path) or FILE.fullmatch(path)
        if not match or match["repo"] not in hub.repos:
            self.reply(404, {"X-Error-Code": "RepoNotFound"})
        elif match["revision"] not in {*hub.branches, *hub.branches.values()}:
            self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        elif match.re is LISTING:
            files = [{"rfilename": file} for file in hub.repos[match["repo"]]]
            commit = hub.branches.get(match["revision"], match["revision"])
            listing = {"id": match["repo"], "sha": commit, "siblings": files}
            self.reply(200, {}, json.dumps(listing).encode())
        elif match["repo"] in hub.gated:
            self.reply(401, {"X-Error-Code": "GatedRepo"})
        elif match["file"] not in hub.repos[match["repo"]]:
            self.reply(404, {"X-Error-Code": "EntryNotFound"})
        else:
            self.send_file(
                match["file"], hub.repos[match["repo"]][match["file"]], match["revision"]
            )

    def do_HEAD(self):
        self.do_GET()

    def send_file(self, name, data, revision):
        commit = self.server.branches.get(revision, revision)
        headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha256(data).hexdigest()}
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            self.reply(206, headers, data[int(span[1]) : int(span[2]) + 1])
            return
        if self.command == "GET":
            self.server.downloads.append(name)
        if self.command == "GET" and name in self.server.stalled:
            self.reply(200, headers | {"Content-Length": len(data)}, data[: len(data) // 2])
            self.server.closing.wait()
        else:
            self.reply(200, headers, data)

    def reply(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        """Stay quiet."""
