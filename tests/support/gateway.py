"""A stand-in for a reverse proxy: it adds TLS, a path and a token to Triton's HTTP port."""

import contextlib
import http.client
import http.server
import ssl
import threading

TOKEN = {"Authorization": "Bearer open-sesame"}


class Gateway(http.server.ThreadingHTTPServer):
    def __init__(self, upstream, chain, key):
        super().__init__(("127.0.0.1", 0), _Handler)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(chain, key)
        self.socket = context.wrap_socket(self.socket, server_side=True)
        self.upstream, self.url = upstream, f"https://127.0.0.1:{self.server_port}"
        self.pages = {}  # its own answers, by the path's first part
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        _, prefix, route = self.path.split("/", 2)
        if self.headers["Authorization"] != TOKEN["Authorization"]:
            return self._answer(401, [b'{"error": "who are you?"}'])  # before it has read the body
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if prefix != "bagel":
            return self._answer(*self.server.pages.get(prefix, (404, [])))
        with contextlib.closing(http.client.HTTPConnection(self.server.upstream, timeout=120)) as upstream:
            upstream.request("POST", f"/{route}", body, dict(self.headers))
            response = upstream.getresponse()
            return self._answer(
                response.status, iter(response.read1, b""), response.getheader("Content-Type")
            )

    def _answer(self, status, pieces, kind="text/html"):
        with contextlib.suppress(OSError):
            self.send_response(status)
            self.send_header("Location", f"{self.server.url}/bagel/{self.path.split('/', 2)[2]}")
            self.send_header("Content-Type", kind)
            self.end_headers()
            for piece in pieces:
                self.wfile.write(piece)

    def log_message(self, *arguments):
        pass
