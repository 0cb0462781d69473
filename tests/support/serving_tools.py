"""Servers on loopback: ours, and mocks of others."""

import base64
import contextlib
import http.client
import http.server
import json
import threading
import time
import urllib.error
import urllib.request

import openai
import tiny

import multi_token


def running(checkpoint, loading=None, **settings):
    return multi_token.serve(checkpoint, block=False, port=0, max_new_tokens=16, **(loading or {}), **settings)


def send(server, path, body=None, **headers):
    data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
    try:
        return urllib.request.urlopen(urllib.request.Request(server.url + path, data, headers), timeout=60)
    except urllib.error.HTTPError as error:
        return error


def post(server, path, body=None, **headers):
    with send(server, path, body, **headers) as response:
        return response.status, json.load(response)


def data_uri(content):
    return "data:application/octet-stream;base64," + base64.b64encode(content).decode()


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.005)


@contextlib.contextmanager
def mock_server(respond):
    """`respond(handler)` answers every request. The server's `seen` lists their paths."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.server.seen.append(self.path)
            self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            with contextlib.suppress(ConnectionError):
                respond(self)

        do_POST = do_HEAD = do_PUT = do_GET

        def reply(self, status, content=b"", **headers):
            content = content if isinstance(content, bytes) else json.dumps(content).encode()
            self.send_response(status)
            for name, value in {"Content-Length": len(content), **headers}.items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(content)

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.address = [], f"127.0.0.1:{server.server_port}"
        server.url = f"http://{server.address}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


CHAT = "/v1/chat/completions"


RED = tiny.row("<image> What is this?", images=[data_uri(tiny.png())])


def client_of(server):
    plain = openai.DefaultHttpxClient(verify=False)  # Loading the certificates would take longer than the request.
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0, http_client=plain)


def ask(server, content="What is this?", **options):
    return client_of(server).chat.completions.create(
        model="any", messages=[{"role": "user", "content": content}], **options
    )


def gate(server):
    """Makes each step of the engine wait for a permit."""
    permits, real = threading.Semaphore(0), server.service.engine.step
    server.service.engine.step = lambda: (permits.acquire(timeout=30), real())
    return permits
