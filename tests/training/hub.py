"""A mock of the Hugging Face Hub on loopback, with one model whose newest revision can change."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

NAME = "owner/model"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.revisions, self.requests = {}, []
        self.after_download = lambda: None
        self.restless = False  # Each question about the newest revision gets a newer one.
        self.lock = threading.Lock()

    def publish(self, files):
        """Gives the new revision."""
        revision = f"{len(self.revisions) + 1:040x}"
        self.revisions[revision] = files
        return revision


@contextmanager
def serving():
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        yield hub
        hub.shutdown()


def _digest(content):
    return hashlib.sha1(content).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        if NAME not in path:  # The client's own business.
            return self._answer(404, b"", {})
        hub.requests.append(f"{self.command} {path}")
        kind, asked, *name = path.partition(f"{NAME}/")[2].split("/")
        with hub.lock:
            revision = max(hub.revisions) if asked == "main" else asked
            if asked == "main" and hub.restless:
                hub.publish(hub.revisions[revision])
        files, headers = hub.revisions[revision], {"X-Repo-Commit": revision}
        if self.command == "GET":
            hub.after_download()
        if kind == "revision":
            body = {"id": NAME, "sha": revision, "siblings": [{"rfilename": f} for f in files]}
        elif kind == "tree":
            body = [
                {"type": "file", "path": file, "size": len(content), "oid": _digest(content)}
                for file, content in files.items()
            ]
        elif name[0] in files:
            return self._answer(200, files[name[0]], headers | {"ETag": _digest(files[name[0]])})
        else:
            return self._answer(404, b"", headers | {"X-Error-Code": "EntryNotFound"})
        return self._answer(200, json.dumps(body).encode(), headers)

    do_HEAD = do_GET

    def _answer(self, status, body, headers):
        self.send_response(status)
        for header in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
