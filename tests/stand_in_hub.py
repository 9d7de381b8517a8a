"""As much of the Hugging Face hub as its client needs to download from, on loopback."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "1" * 40


@contextmanager
def serving(repositories):
    """For {owner/name: folder}, yields the environment that points a client here, and the list of files sent."""
    sent = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path = unquote(urlsplit(self.path).path)
            route = re.fullmatch(r"(/api/models|/api/datasets|/datasets|)/([^/]+/[^/]+)(?:/(\w+)/\w+/?(.*))?", path)
            if not route or route[2] not in repositories:
                return self.reply(404, b"{}", {"X-Error-Code": "RepoNotFound"})
            _, name, action, file = route.groups()
            folder = repositories[name]
            files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
            digests = {file: hashlib.sha1(content).hexdigest() for file, content in files.items()}
            if action == "resolve":
                if self.command == "GET":
                    sent.append(f"{name}/{file}")
                return self.reply(200, files[file], {"ETag": digests[file], "X-Repo-Commit": COMMIT})
            tree = [{"type": "file", "path": file, "size": len(files[file]), "oid": digests[file]} for file in files]
            summary = {"id": name, "sha": COMMIT, "siblings": [{"rfilename": file} for file in files]}
            self.reply(200, json.dumps(tree if action == "tree" else summary).encode(), {})

        do_HEAD = do_GET

        def reply(self, status, body, headers):
            self.send_response(status)
            for key, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(key, value)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_OFFLINE": "0"}, sent
        finally:
            server.shutdown()
