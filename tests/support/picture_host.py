"""A web server on loopback, whose answers a test chooses."""

import ssl
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def answer(body=b"", status=200, **headers):
    """Return the bytes of a response. A header that is None is left out."""
    headers = {"content_length": len(body), **headers}
    lines = [f"{name.replace('_', '-')}: {value}\r\n" for name, value in headers.items() if value is not None]
    return f"HTTP/1.1 {status} Status\r\n{''.join(lines)}\r\n".encode() + body


class _Handler(BaseHTTPRequestHandler):
    def handle(self):
        self.server.connections += 1
        with suppress(OSError):
            super().handle()

    def do_GET(self):
        self.server.requests.append((self.path, self.headers))
        given = self.server.answers.get(self.path.partition("?")[0], answer(status=404))
        try:
            for piece in [given] if isinstance(given, bytes) else given():
                self.wfile.write(piece)
        except OSError:
            self.server.hung_up.set()


class PictureHost(ThreadingHTTPServer):
    """`answers` has, for each path, a response's bytes or a function that yields them."""

    def __init__(self, certificate=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.answers, self.requests, self.connections, self.hung_up = {}, [], 0, threading.Event()
        self.address = f"127.0.0.1:{self.server_port}"
        self.url = f"{'https' if certificate else 'http'}://{self.address}"
        if certificate:
            (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(*certificate)
            self.socket = context.wrap_socket(self.socket, server_side=True)
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()

    def offer(self, given):
        """Return a new URL with that answer."""
        path = f"/{len(self.answers)}.png"
        self.answers[path] = given
        return self.url + path
