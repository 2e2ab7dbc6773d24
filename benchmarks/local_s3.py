"""A real S3 server on loopback, behind a proxy that counts requests, and delays or breaks those that it is told to."""

import contextlib
import http.client
import os
import socket
import struct
import subprocess
import threading
import time
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

MINIO = Path(__file__).parents[1] / ".tools-s3" / "bin" / "minio"
"""`make s3-server` installs it."""
KEY, SECRET = "dummy-access-key", "dummy-secret-key"

RESET, TRUNCATE = "reset", "truncate"
"""The faults besides a status: a reset connection, and a body that ends halfway."""
ERROR_CODES = {403: "AccessDenied", 404: "NoSuchBucket", 500: "InternalError", 503: "SlowDown"}


def storage_options(port):
    return {"key": KEY, "secret": SECRET, "endpoint_url": f"http://127.0.0.1:{port}"}


def environment(port):
    """Return the variables that keep every S3 client on loopback. The server does not know these credentials."""
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": "unknown-key",
        "AWS_SECRET_ACCESS_KEY": "unknown-secret",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "no_proxy": "127.0.0.1",
    }


@contextlib.contextmanager
def run_minio(directory):
    """Start the server, and yield its port."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    settings = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET, "MINIO_BROWSER": "off", "MINIO_UPDATE": "off"}
    # Otherwise it refuses a directory on the root disk, and limits its requests by the free memory.
    settings |= {"MINIO_CI_CD": "on", "MINIO_API_REQUESTS_MAX": "1000", "HOME": str(directory)}
    command = [MINIO, "server", "--quiet", "--address", f"127.0.0.1:{port}", Path(directory, "data")]
    with subprocess.Popen(command, env=settings, stdout=subprocess.DEVNULL) as server:
        try:
            deadline = time.monotonic() + 60
            while not _is_ready(port):
                if server.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError("MinIO did not start")
                time.sleep(0.1)
            yield port
        finally:
            server.kill()


def _is_ready(port):
    with contextlib.suppress(OSError), contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/minio/health/cluster")
        return connection.getresponse().status == 200
    return False


@dataclass(frozen=True)
class Request:
    method: str
    """As in HTTP, or "COPY" for a copy on the server."""
    path: str

    @property
    def is_chunk(self):
        return "/c/" in self.path


class Proxy(ThreadingHTTPServer):
    """Calls `rule` with each request before it passes it on. The rule may wait, and may return a fault or a status."""

    request_queue_size = 512

    def __init__(self, upstream_port):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream_port = upstream_port
        self.changed = threading.Condition()
        self.in_flight = 0
        """Of requests for chunks."""
        self.reset()

    def reset(self, rule=lambda request: None):
        self.rule = rule
        self.started = []
        self.finished = []
        self.most_in_flight = 0

    def wait_until(self, condition, seconds=20):
        """Return whether the condition came true."""
        with self.changed:
            return self.changed.wait_for(condition, seconds)

    @contextlib.contextmanager
    def counting(self, request):
        with self.changed:
            self.started.append(request)
            self.in_flight += request.is_chunk
            self.most_in_flight = max(self.most_in_flight, self.in_flight)
            self.changed.notify_all()
        try:
            yield
        finally:
            with self.changed:
                self.finished.append(request)
                self.in_flight -= request.is_chunk
                self.changed.notify_all()


@contextlib.contextmanager
def run_proxy(upstream_port):
    with Proxy(upstream_port) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.upstream = http.client.HTTPConnection("127.0.0.1", self.server.upstream_port)
        with contextlib.closing(self.upstream), contextlib.suppress(ConnectionError):
            super().handle()

    def relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = Request("COPY" if "x-amz-copy-source" in self.headers else self.command, self.path)
        # The count ends before the answer is sent, so that it never overlaps the request that follows.
        with self.server.counting(request):
            fault = self.server.rule(request)
            if fault == RESET:
                return self.reset_connection()
            status, headers, contents = self.error(fault) if fault in ERROR_CODES else self.forward(body)
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(contents[: len(contents) // 2] if fault == TRUNCATE else contents)
        self.close_connection |= fault == TRUNCATE

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def forward(self, body):
        headers = {name: value for name, value in self.headers.items() if name.lower() != "expect"}
        try:
            self.upstream.request(self.command, self.path, body, headers)
            response = self.upstream.getresponse()
        except ConnectionError:  # The server has closed an idle connection.
            self.upstream.close()
            self.upstream.request(self.command, self.path, body, headers)
            response = self.upstream.getresponse()
        contents = response.read()
        headers = {name: value for name, value in response.getheaders() if name.lower() != "transfer-encoding"}
        headers.setdefault("Content-Length", len(contents))
        return response.status, headers, contents

    def error(self, status):
        contents = f"<Error><Code>{ERROR_CODES[status]}</Code><Message>as asked</Message></Error>".encode()
        return status, {"Content-Length": len(contents)}, contents

    def reset_connection(self):
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.connection.close()
        self.close_connection = True

    def log_message(self, *_):
        """The proxy keeps its own lists of requests."""
