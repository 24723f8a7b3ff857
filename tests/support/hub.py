"""A stand-in for huggingface.co on loopback, which serves one folder under any id that it is given."""

import contextlib
import hashlib
import json
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

COMMIT = "a" * 40


@contextlib.contextmanager
def stand_in_hub(repository, folder, cache):
    """Yield the environment that points a process at it, and the list of paths that it was asked for."""
    files, asked = {path.name: path.read_bytes() for path in folder.iterdir()}, []
    etags = {name: hashlib.sha1(data).hexdigest() for name, data in files.items()}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(path := urlsplit(self.path).path)
            status, body, etag = 200, b"", ""
            if (match := re.fullmatch(f"/{repository}/resolve/[^/]+/(.+)", path)) and match[1] in files:
                body, etag = files[match[1]], etags[match[1]]
            elif path.startswith(f"/api/models/{repository}/tree/"):
                tree = [{"type": "file", "path": n, "size": len(files[n]), "oid": etags[n]} for n in files]
                body = json.dumps(tree).encode()
            elif path.startswith(f"/api/models/{repository}"):
                siblings = [{"rfilename": name} for name in files]
                body = json.dumps({"id": repository, "sha": COMMIT, "siblings": siblings}).encode()
            else:
                status = 404
            self.send_response(status)
            headers = {"Content-Length": len(body), "ETag": f'"{etag}"', "X-Repo-Commit": COMMIT}
            for name, value in (
                headers | ({"X-Error-Code": "RepoNotFound"} if status == 404 else {})
            ).items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(cache)}
        try:
            yield environment | {"NO_PROXY": "127.0.0.1", "HF_HUB_DISABLE_TELEMETRY": "1"}, asked
        finally:
            server.shutdown()
