"""Runs the app behind waitress, from the first request to a graceful stop."""

import gc
import json
import logging
import secrets
import select
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Self

from waitress import create_server, wasyncore
from waitress.channel import HTTPChannel
from waitress.task import ErrorTask

from multi_token.errors import MultiTokenError
from multi_token.serving.app import create_app, is_loopback
from multi_token.serving.background import leaving_a_core
from multi_token.serving.errors import error_body
from multi_token.serving.service import Service
from multi_token.settings.serving import ServerSettings

logger = logging.getLogger(__name__)
_SPARE_THREADS = 8  # For /health and refusals when every slot is taken.
_FLUSH_SECONDS = 10
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class _JsonErrorTask(ErrorTask):
    """For requests that waitress refuses before the app sees them."""

    def execute(self) -> None:
        error = self.request.error
        message = "The request is larger than --max_body_mb." if error.code == 413 else f"{error.reason}: {error.body}"
        body = json.dumps(error_body(error.code, message)).encode()
        self.status = f"{error.code} {error.reason}"
        self.content_length = len(body)
        self.response_headers.append(("Content-Type", "application/json"))
        self.set_close_on_finish()
        self.write(body)


class _Channel(HTTPChannel):
    error_task_class = _JsonErrorTask


def listen(settings: ServerSettings) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
        return socket.create_server((settings.host, settings.port), family=family)
    except OSError as error:
        raise MultiTokenError(
            f"Cannot listen on {settings.host}:{settings.port} ({error.strerror}). Choose another --port or --host."
        ) from error


def with_key_if_reachable(settings: ServerSettings) -> ServerSettings:
    """A server that other machines can reach gets a key, unless its owner has chosen to run it open."""
    if settings.api_key or settings.no_api_key or is_loopback(settings.host):
        return settings
    key = secrets.token_urlsafe(24)
    print(f"Other machines can reach {settings.host}, so requests need this API key: {key}", flush=True)
    return settings.model_copy(update={"api_key": [key]})


class Server:
    """Has a `url`, an `api_key` if it needs one, and a `stop` that is also called at the end of a `with` block."""

    def __init__(self, service: Service) -> None:
        self.service, settings = service, service.settings
        listener = listen(settings)
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        self.url = f"http://{host}:{listener.getsockname()[1]}"
        self.api_key = next(iter(settings.api_key), None)
        threads = settings.max_batch_size + settings.max_queue + _SPARE_THREADS
        self._sockets: dict[int, wasyncore.dispatcher] = {}
        self._waitress = create_server(
            create_app(service),
            self._sockets,
            sockets=[listener],
            threads=threads,
            # Without poll, as on Windows, CPython can watch 512 sockets.
            connection_limit=threads + 500 if hasattr(select, "poll") else 500,
            asyncore_use_poll=True,
            channel_request_lookahead=1,  # Keeps reading, which is how a client's leaving is noticed.
            # A body a little too large is read first, or its sender would see a broken pipe and not the reason.
            max_request_body_size=int(settings.max_body_mb * 2e6),
            # An answer that is not being read waits in a file, or it would hold its thread and its place for ever.
            outbuf_high_watermark=2**40,
            recv_bytes=1 << 18,
            log_socket_errors=False,
        )
        self._waitress.channel_class = _Channel
        self._thread = threading.Thread(target=self._answer_http, name="http", daemon=True)
        self.stopping = threading.Event()
        self.stopped = threading.Event()

    def _answer_http(self) -> None:
        try:
            self._waitress.run()
        finally:
            self.stopping.set()  # If it has failed, nobody can reach the server any more.

    def __str__(self) -> str:
        return f"Serving {', '.join(self.service.frontends)} at {self.url}"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self) -> None:
        """Refuses new requests, and returns when those that were accepted are finished."""
        self.stopping.set()
        self.stopped.wait()

    def run(self, on_ready: Callable[[Self], None] | None) -> None:
        """Runs the engine in this thread until the server is stopped: in the main thread, also by a signal."""
        try:
            with self._stopping_on_signals():
                self._thread.start()
                threading.Thread(target=self._drain, name="drain", daemon=True).start()
                if threading.current_thread() is threading.main_thread():
                    gc.freeze()  # Or each full collection would walk the libraries' objects, and stall every answer.
                if on_ready:
                    on_ready(self)
                self.service.engine.serve(leaving_a_core)
        finally:
            if threading.current_thread() is threading.main_thread():
                gc.unfreeze()
            self.stopping.set()
            self.stopped.set()

    @contextmanager
    def _stopping_on_signals(self) -> Iterator[None]:
        numbers = _STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
        previous = {number: signal.getsignal(number) for number in numbers}

        def restore() -> None:
            for number, handler in previous.items():
                signal.signal(number, handler)

        def stop(*_: object) -> None:
            restore()  # A second signal acts at once.
            self.stopping.set()

        for number in numbers:
            signal.signal(number, stop)
        try:
            yield
        finally:
            restore()

    def _drain(self) -> None:
        self.stopping.wait()
        self.service.closing = True
        logger.info("Finishing %d answer(s). Signal again to stop at once.", self.service.active)
        while self.service.active:
            time.sleep(0.05)
        deadline = time.monotonic() + _FLUSH_SECONDS
        channels = self._waitress.active_channels
        while time.monotonic() < deadline and any(
            channel.requests or channel.total_outbufs_len for channel in list(channels.values())
        ):
            time.sleep(0.05)
        self._waitress.task_dispatcher.shutdown()
        self._waitress.trigger.pull_trigger(lambda: wasyncore.close_all(self._sockets))
        self._thread.join(_FLUSH_SECONDS)
        self.service.engine.close()
