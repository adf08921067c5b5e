"""Serves the file `update` over HTTPS, and prints the path and the first byte of each request.

    download_server.py CERTIFICATE KEY

`/cut` ends each answer after 300,000 bytes, `/moved` leads there, and `/stall` stops in its first
answer. `/whole` knows no ranges, and cuts its first answer. Any other path is missing.
"""

import ssl
import sys
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

PART = 300_000
requests = Counter()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        start = int(self.headers["Range"].removeprefix("bytes=").rstrip("-"))
        print(self.path, start, flush=True)
        requests[self.path] += 1
        data, is_first = Path("update").read_bytes(), requests[self.path] == 1
        if self.path == "/moved":
            self.answer(302, Location="/cut")
        elif self.path == "/whole":
            self.answer(200, Content_Length=len(data))
            self.wfile.write(data[:PART] if is_first else data)
        elif self.path in ["/cut", "/stall"]:
            extent = f"bytes {start}-{len(data) - 1}/{len(data)}"
            self.answer(206, Content_Length=len(data) - start, Content_Range=extent)
            is_whole = self.path == "/stall" and not is_first
            self.wfile.write(data[start:] if is_whole else data[start : start + PART])
            if self.path == "/stall" and is_first:
                threading.Event().wait()
        else:
            self.answer(404)

    def answer(self, status, **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()


server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain(*sys.argv[1:])
server.socket = context.wrap_socket(server.socket, server_side=True)
print(server.server_port, flush=True)
server.serve_forever()
