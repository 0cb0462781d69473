"""Starts servers on loopback and times streamed requests to them."""

import base64
import contextlib
import functools
import json
import os
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
from common import peak_mb

import multi_token
from multi_token.exporting.chat_templates import for_llama_cpp
from multi_token.llama_cpp.conversion import without_wrapper, write_lm
from multi_token.llama_cpp.tokenizer import add_tokenizer

HERE = Path(__file__).parents[1]


@dataclass
class Running:
    url: str
    process: psutil.Process

    def processes(self) -> list[psutil.Process]:
        return [self.process, *self.process.children(recursive=True)]

    def pause(self) -> None:
        """Some servers poll while idle, which would slow the one being timed."""
        for process in self.processes():
            process.suspend()

    def resume(self) -> None:
        for process in self.processes():
            process.resume()

    def peak_mb(self) -> int:
        return sum(peak_mb(process.pid) for process in self.processes())

    def get(self, path: str) -> Any:
        return urllib.request.urlopen(self.url + path, timeout=600)

    def post(self, path: str, body: Any) -> Any:
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        return urllib.request.urlopen(
            urllib.request.Request(self.url + path, data, {"Content-Type": "application/json"}), timeout=600
        )

    def stream(self, path: str, body: dict[str, Any]) -> tuple[float, list[float], int]:
        """When the request was sent, when each event came, and the number of tokens."""
        sent, times, tokens = time.perf_counter(), [], 0
        with self.post(path, {**body, "stream": True, "stream_options": {"include_usage": True}}) as response:
            for line in response:
                if line.startswith(b"data: {"):
                    times.append(time.perf_counter())
                    tokens = (json.loads(line[6:]).get("usage") or {}).get("completion_tokens", tokens)
        return sent, times, tokens


@contextlib.contextmanager
def start(*command: Any, environment: dict[str, str] | None = None) -> Iterator[Running]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    words = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    environment = environment or {name: value for name, value in os.environ.items() if name != "GOMP_SPINCOUNT"}
    with subprocess.Popen(words, stdout=sys.stderr, env=environment) as process:
        try:
            deadline = time.monotonic() + 900
            while process.poll() is None and time.monotonic() < deadline:
                with contextlib.suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health"):
                    break
                time.sleep(0.3)
            else:
                raise RuntimeError(f"{words[0]} did not start")
            yield Running(f"http://127.0.0.1:{port}", psutil.Process(process.pid))
        finally:
            process.terminate()


def command(code: Path, *words: object) -> tuple[list[str], dict[str, str]]:
    """A command of the package in the folder `code`, and its environment."""
    environment = {**os.environ, "PYTHONPATH": str(code.resolve())}
    if code != HERE:  # Importing this version has set it, and another must run as it would by itself.
        environment.pop("GOMP_SPINCOUNT", None)
    return [sys.executable, "-P", "-m", "multi_token", *map(str, words)], environment


def ours(checkpoint: Any, *flags: Any, code: Path = HERE) -> contextlib.AbstractContextManager[Running]:
    words, environment = command(code, "serve", "--model_lora_path", checkpoint, *flags)
    return start(*words, environment=environment)


def local_vllm() -> dict[str, str]:
    """An environment in which it keeps to this machine."""
    local = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    return {**os.environ, **local}


def vllm(program: Path, model: Any) -> contextlib.AbstractContextManager[Running]:
    environment = {**local_vllm(), "VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    flags = "--dtype float32 --enforce-eager --enable-prompt-embeds --enable-prefix-caching --max-model-len 1024"
    return start(program, "serve", model, *flags.split(), environment=environment)


def data_uri(file: Any) -> str:
    return "data:;base64," + base64.b64encode(Path(file).read_bytes()).decode()


def gguf_file(checkpoint: Any, bits: int, work: Path) -> Path:
    """The checkpoint's language model with its tokenizer, for llama-server."""
    if not (file := work / f"lm-{bits}.gguf").exists():
        model = multi_token.load(checkpoint, load_bits=16, merge_adapter=False)
        prompt_builder, rows = model.processor.prompt_builder, model.processor.vocabulary
        tokenizer = functools.partial(
            add_tokenizer, prompt_builder=prompt_builder, rows=rows, chat_template=for_llama_cpp(prompt_builder)
        )
        write_lm(without_wrapper(model.lm), file, bits, tokenizer)
    return file
