"""A llama-server of our own on loopback, for as long as an export is checked."""

import base64
import contextlib
import os
import secrets
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import httpx
from pydantic import BaseModel

from multi_token.errors import BackendError, summary
from multi_token.exporting.trials import Trial

_SECONDS = 900
_LIKELIEST = 50


class _Candidate(BaseModel):
    id: int
    logprob: float


@dataclass(frozen=True)
class Reply:
    prompt_tokens: int
    logprobs: dict[int, float]  # Of the likeliest next tokens.


def _request(trial: Trial) -> dict[str, object]:
    part: dict[str, object] | None = None
    if trial.media is not None:
        data = base64.b64encode(trial.file()).decode()
        part = {"type": "input_audio", "input_audio": {"data": data, "format": "wav"}}
        if trial.media_type == "image":
            part = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}
    return {"messages": trial.messages(part)}


class LlamaServer:
    def __init__(self, client: httpx.Client) -> None:
        self._client = client

    def build(self) -> str:
        return self._client.get("/props").json().get("build_info", "of an unknown build")

    def token_ids(self, trial: Trial) -> list[int]:
        """For a trial without media."""
        prompt = self._post("/apply-template", _request(trial)).json()["prompt"]
        return self._post("/tokenize", {"content": prompt, "add_special": True, "parse_special": True}).json()["tokens"]

    def ask(self, trial: Trial) -> Reply:
        options = {
            "max_tokens": 1,
            "temperature": 0,
            "logprobs": True,
            "top_logprobs": _LIKELIEST,
            "cache_prompt": False,
        }
        # It reports nothing for a token that ends the answer or is half a character, so it is made to write a letter.
        options_and_letter = {**options, "logit_bias": [["a", 100]]}
        reply = self._post("/v1/chat/completions", {**_request(trial), **options_and_letter}).json()
        candidates = map(_Candidate.model_validate, reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"])
        return Reply(reply["usage"]["prompt_tokens"], {candidate.id: candidate.logprob for candidate in candidates})

    def _post(self, route: str, body: dict[str, object]) -> httpx.Response:
        response = self._client.post(route, json=body)
        if response.is_error:
            raise BackendError(f"llama-server answered {response.status_code}: {summary(ValueError(response.text))}")
        return response


@contextlib.contextmanager
def started(command: Sequence[str]) -> Iterator[LlamaServer]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port, key = free.getsockname()[1], secrets.token_hex(16)
    environment = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_ARG_")}
    words = [*command, "--host", "127.0.0.1", "--port", str(port), "--parallel", "1"]
    headers = {"Authorization": f"Bearer {key}"}
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(
            words, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env={**environment, "LLAMA_API_KEY": key}
        ) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", headers=headers, timeout=_SECONDS, trust_env=False) as client,
    ):
        try:
            _wait_until_ready(client, process)
            yield LlamaServer(client)
        except httpx.HTTPError as error:
            log.seek(0)
            last = " ".join(log.read().split())[-400:]
            raise BackendError(
                f"llama-server could not run the export, so nothing was kept. It said: {last}"
            ) from error
        finally:
            process.kill()


def _wait_until_ready(client: httpx.Client, process: subprocess.Popen[bytes]) -> None:
    deadline = time.monotonic() + _SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(httpx.TransportError):
            if client.get("/health").is_success:
                return
        time.sleep(0.1)
    raise httpx.ConnectError("It did not start.")
