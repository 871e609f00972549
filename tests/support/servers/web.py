"""Web servers within this process: one for files, and a relay that counts and spoils requests."""

import contextlib
import dataclasses
import http.client
import http.server
import re
import threading
from collections.abc import Callable
from urllib.parse import unquote, urlsplit

_HOP_HEADERS = ("connection", "expect", "transfer-encoding", "content-length")


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def handle(self):
        # Clients hang up on answers that they no longer want.
        with contextlib.suppress(ConnectionError):
            super().handle()

    def answer(self, status, headers=(), body=b"", length=None):
        self.send_response_only(status)
        for name, value in (*headers, ("Content-Length", length or len(body))):
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)


class _Server(http.server.ThreadingHTTPServer):
    request_queue_size = 64


@contextlib.contextmanager
def _serving(handler):
    with _Server(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


@contextlib.contextmanager
def files(folder, *, ranges=True, versions=True, most_bytes=1 << 40):
    """Yields the port. Paths under /moved/ redirect to the same name without it."""

    class Files(_Handler):
        def do_GET(self):
            if self.path.startswith("/moved/"):
                return self.answer(302, [("Location", self.path.removeprefix("/moved"))])
            file = folder / unquote(urlsplit(self.path).path).lstrip("/")
            if not file.is_file():
                return self.answer(404)
            data, headers = file.read_bytes(), [("ETag", f'"{file.stat().st_mtime_ns}"')] * versions
            span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
            if not (ranges and span):
                return self.answer(200, headers, data)
            start, stop = int(span[1]), min(int(span[2]) + 1, int(span[1]) + most_bytes, len(data))
            if start >= stop:
                return self.answer(416)
            headers.append(("Content-Range", f"bytes {start}-{stop - 1}/{len(data)}"))
            return self.answer(206, headers, data[start:stop])

    with _serving(Files) as port:
        yield port


@dataclasses.dataclass
class Request:
    method: str
    path: str
    headers: http.client.HTTPMessage
    sent: int
    received: int = 0
    # Only that of a small request.
    body: bytes = b""


@dataclasses.dataclass
class Relay:
    port: int = 0
    requests: list[Request] = dataclasses.field(default_factory=list)
    # Returns a status or (status, headers, body) to answer with, "drop" to hang up, "cut" to break
    # the answer off, "lose" to hang up once the server has done the work, or None.
    spoil: Callable[[Request], int | tuple | str | None] = lambda request: None


@contextlib.contextmanager
def relay(port):
    state = Relay()

    class Relaying(_Handler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            state.requests.append(seen := Request(self.command, self.path, self.headers, len(body)))
            seen.body = body if len(body) < 1 << 16 else b""
            if isinstance(fault := state.spoil(seen), int):
                return self.answer(fault)
            if isinstance(fault, tuple):
                return self.answer(*fault)
            if fault == "drop":
                self.close_connection = True
                return None
            headers = {n: v for n, v in self.headers.items() if n.lower() != "expect"}
            with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as server:
                server.request(self.command, self.path, body or None, headers)
                reply = server.getresponse()
                data = reply.read()
            if fault == "lose":
                self.close_connection = True
                return None
            seen.received = len(data)
            kept = [
                (name, value.replace(f"127.0.0.1:{port}", f"127.0.0.1:{state.port}"))
                for name, value in reply.getheaders()
                if name.lower() not in _HOP_HEADERS
            ]
            self.close_connection = fault == "cut"
            data = data[: len(data) // 2] if fault == "cut" else data
            length = reply.getheader("Content-Length") or seen.received
            return self.answer(reply.status, kept, data, length)

        do_HEAD = do_PUT = do_POST = do_DELETE = do_GET

    with _serving(Relaying) as state.port:
        yield state
