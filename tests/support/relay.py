"""A bad network between a client and a loopback server."""

import contextlib
import socket
import socketserver
import threading


class Relay(socketserver.ThreadingTCPServer):
    """Passes connections on to a port, and counts the bytes that are `sent` either way.

    While that count is above `limit` it hangs up on every connection, or `stalls` it in silence.
    """

    daemon_threads = True

    def __init__(self, target, *, limit=float("inf"), stalls=False):
        super().__init__(("127.0.0.1", 0), None)
        self._target, self._counting = target, threading.Lock()
        self.port = self.server_address[1]
        self.sent, self.limit, self.stalls = 0, limit, stalls
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def finish_request(self, client, address):
        with socket.create_connection(("127.0.0.1", self._target)) as server:
            threading.Thread(target=self._pass_on, args=[server, client], daemon=True).start()
            self._pass_on(client, server, is_client=True)

    def _pass_on(self, source, sink, is_client=False):
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            while data := source.recv(1 << 16):
                with self._counting:
                    room, self.sent = max(self.limit - self.sent, 0), self.sent + len(data)
                sink.sendall(data[: min(room, len(data))])
                if room < len(data) and not self.stalls:
                    break
        # Only the client's giving up ends a stall.
        if is_client or not (self.stalls and self.sent > self.limit):
            with contextlib.suppress(OSError):
                sink.shutdown(socket.SHUT_RDWR)

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()
