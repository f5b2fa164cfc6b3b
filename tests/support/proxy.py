"""A loopback proxy in front of the test server: it records requests, and injects the faults of networks."""

import http.client
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from support.minio import s3_environment


@dataclass
class Request:
    method: str
    path: str
    headers: dict
    body: bytes
    answered: int = 0


class Proxy(ThreadingHTTPServer):
    """Set `rule` to a function of (request, forward) that returns (status, headers, body), or None to hang up."""

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, port=None):
        super().__init__(("127.0.0.1", 0), _Exchange)
        self.target = port
        self.requests = []
        self.rule = lambda request, forward: forward()
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.environment = s3_environment(self.endpoint)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Tests kill clients and servers in mid-request."""

    def forward(self, request):
        connection = http.client.HTTPConnection("127.0.0.1", self.target)
        try:
            connection.request(request.method, request.path, request.body, request.headers)
            answer = connection.getresponse()
            return answer.status, dict(answer.getheaders()), answer.read()
        finally:
            connection.close()


class _Exchange(BaseHTTPRequestHandler):
    def serve(self):
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = Request(self.command, self.path, headers, self.rfile.read(int(headers.get("content-length", 0))))
        self.server.requests.append(request)
        answer = self.server.rule(request, lambda: self.server.forward(request))
        if answer is None:
            return
        status, headers, body = answer
        request.answered = len(body)
        self.send_response_only(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            if name != "Transfer-Encoding":
                self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve
