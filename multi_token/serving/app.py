"""The routes, and the checks that come before them."""

import hashlib
import hmac
import ipaddress
import json
import mimetypes
import time
from collections.abc import Callable, Iterator
from urllib.parse import urlsplit

from flask import Flask, Response, g, request
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from multi_token.errors import InputError
from multi_token.serving import transcriptions as transcribing
from multi_token.serving.attachments import inspect_file
from multi_token.serving.background import out_of_the_way
from multi_token.serving.errors import HttpError, explain
from multi_token.serving.openai_replies import ChatReply, describe_model
from multi_token.serving.openai_requests import read_chat, take_prompt_options
from multi_token.serving.requests import read_bytes, read_generate, read_json
from multi_token.serving.service import Answers, Service
from multi_token.settings.serving import ServerSettings

_OPEN_ENDPOINTS = ("page", "static", "health")
_PAGE_POLICY = "default-src 'self'; img-src 'self' data: blob:; media-src 'self' data: blob:; frame-ancestors 'none'"


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def _check_caller(settings: ServerSettings) -> None:
    if settings.api_key:
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        matches = [hmac.compare_digest(token.encode(), key.encode()) for key in settings.api_key]
        g.key_number = matches.index(True) if scheme.lower() == "bearer" and any(matches) else None
        if g.key_number is None and request.endpoint not in _OPEN_ENDPOINTS:
            raise HttpError(401, "The API key is missing or wrong. Send the header Authorization: Bearer KEY.")
        return
    # With no key, these two checks are all that keeps a web page in the user's browser from using the server.
    host = request.headers.get("Host", "localhost")
    try:
        name = urlsplit(f"//{host}").hostname
        origin = urlsplit(request.headers.get("Origin", f"//{host}")).netloc
    except ValueError as error:
        raise InputError("The Host or Origin header is malformed.") from error
    if is_loopback(settings.host) and not is_loopback(name):
        raise HttpError(403, "The Host header is not a loopback name. Behind a proxy, start the server with --api_key.")
    if origin != host:
        raise HttpError(403, "Requests from other sites' pages are refused unless the server has an --api_key.")


def _cache_scope(salt: object) -> str:
    """Nothing that is cached under one scope is found under another."""
    if not isinstance(salt, str):
        raise InputError("cache_salt must be a text.")
    return hashlib.sha256(json.dumps([g.get("key_number"), salt]).encode()).hexdigest()


def _streamed(events: Iterator[str], answers: Answers | None = None) -> Response:
    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    response = Response(events, mimetype="text/event-stream", headers=headers)
    if answers:
        response.call_on_close(answers.updates.close)
    return response


def _client_left() -> Callable[[], bool]:
    return request.environ.get("waitress.client_disconnected", lambda: False)


def create_app(service: Service) -> Flask:
    mimetypes.add_type("text/javascript", ".js")  # Windows' registry may say plain text, which browsers will not run.
    app = Flask(__name__, static_folder="page", static_url_path="/page")
    settings, started = service.settings, int(time.time())
    modalities = [
        modality for frontend in service.frontends.values() for modality in frontend.processor.modalities.values()
    ]
    app.config["MAX_CONTENT_LENGTH"] = int(settings.max_body_mb * 1e6)
    app.before_request(lambda: _check_caller(settings))
    app.register_error_handler(Exception, explain)

    @app.after_request
    def finish(response: Response) -> Response:
        route = request.url_rule.rule if request.url_rule else "other"
        service.metrics.requests.labels(route, response.status_code).inc()
        response.headers.update({"X-Content-Type-Options": "nosniff", "Content-Security-Policy": _PAGE_POLICY})
        if response.status_code in (429, 503):
            response.headers["Retry-After"] = "1"
        return response

    @app.post("/generate")
    def generate() -> dict[str, object]:
        _, frontend = service.choose((body := read_json(settings, modalities)).get("model"))
        scope = _cache_scope(body.pop("cache_salt", ""))
        asked = read_generate(body, frontend.processor, service.defaults)
        answers = service.start(frontend, asked, scope, _client_left())
        for _update in answers.updates:
            pass
        (answer,) = answers.completions
        reference = {} if asked.reference is None else {"reference": asked.reference}
        return {
            "output": answer.text,
            "finish_reason": answer.finish_reason,
            "usage": answers.usage(),
            **reference,
            **answers.recognition(),
        }

    @app.post("/v1/chat/completions")
    def chat() -> dict[str, object] | Response:
        name, frontend = service.choose((body := read_json(settings, modalities)).get("model"))
        scope = _cache_scope(body.pop("cache_salt", ""))
        frontend = frontend.with_processor(take_prompt_options(body, frontend.processor))
        asked = read_chat(body, frontend.processor, service.defaults)
        answers = service.start(frontend, asked, scope, _client_left())
        reply = ChatReply(name, frontend.processor.prompt_builder, asked, answers)
        return _streamed(reply.events(answers.begun()), answers) if asked.stream else reply.whole()

    @app.post("/v1/audio/transcriptions")
    def transcriptions() -> dict[str, object] | Response:
        if len(request.files.getlist("file")) != 1:
            raise InputError("Send one clip, as the field file of a multipart form.")
        granularities = {"timestamp_granularities": request.form.getlist("timestamp_granularities[]")}
        fields = {key: value for key, value in request.form.items() if key != "timestamp_granularities[]"}
        options = transcribing.TranscriptionOptions.parse({**granularities, **fields})
        _, frontend = service.choose(options.model)
        scope = _cache_scope(options.cache_salt)
        job = transcribing.Transcription(
            service, frontend, options, scope, _client_left(), request.files["file"].read()
        )
        if options.stream:
            return _streamed(job.events())
        reply = job.reply()
        return reply if isinstance(reply, dict) else Response(reply, mimetype="text/plain")

    @app.post("/attachments")
    def attachments() -> dict[str, object]:
        content = read_bytes(settings)
        _, frontend = service.choose(request.args.get("model"))
        with service.decoding:
            return out_of_the_way(lambda: inspect_file(content, frontend.processor.modalities))

    @app.get("/v1/models")
    def models() -> dict[str, object]:
        listed = [describe_model(name, frontend.processor, started) for name, frontend in service.frontends.items()]
        return {"object": "list", "data": listed}

    @app.get("/v1/models/<path:name>")
    def model(name: str) -> dict[str, object]:
        return describe_model(name, service.named(name).processor, started)

    @app.get("/health")
    def health() -> dict[str, str]:
        if service.closing:
            raise HttpError(503, "The server is shutting down.")
        return {"status": "ok", "engine": service.engine.name}

    @app.get("/metrics")
    def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), content_type=CONTENT_TYPE_LATEST)

    @app.get("/")
    def page() -> Response:
        return app.send_static_file("index.html")

    return app
