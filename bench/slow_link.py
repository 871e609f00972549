"""A loopback relay that makes a server as slow as a bucket: `slow_link.py PORT SERVER_PORT`."""

import contextlib
import socket
import sys
import threading
import time

LATENCY_SECONDS = 0.030
BYTES_PER_SECOND = 10e6
_CHUNK_BYTES = 256 << 10


def _pump(source, target, last_sender):
    """Pass one direction on. The first bytes of each request and answer wait half the latency."""
    chunk, due = memoryview(bytearray(_CHUNK_BYTES)), 0.0
    with contextlib.suppress(OSError):
        while count := source.recv_into(chunk):
            if last_sender[0] is not source:
                last_sender[0], due = source, time.monotonic() + LATENCY_SECONDS / 2
            # A link that has been idle gains nothing by that.
            due = max(due, time.monotonic() - LATENCY_SECONDS) + count / BYTES_PER_SECOND
            time.sleep(max(0, due - time.monotonic()))
            target.sendall(chunk[:count])
    with contextlib.suppress(OSError):
        target.shutdown(socket.SHUT_WR)


def main(port, server_port):
    with socket.create_server(("127.0.0.1", port), backlog=256) as listener:
        while True:
            ends = listener.accept()[0], socket.create_connection(("127.0.0.1", server_port))
            last_sender = [None]
            for source, target in ends, ends[::-1]:
                source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                arguments = source, target, last_sender
                threading.Thread(target=_pump, args=arguments, daemon=True).start()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
