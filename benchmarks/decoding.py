"""Our server beside transformers' generate, llama.cpp and vLLM: one model, the same lengths, one run."""

import resource
import statistics
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path
from typing import Any

import servers
import torch
from common import LM, parser, read_rows, report
from servers import Running, data_uri
from transformers import AutoModelForCausalLM, AutoTokenizer

NEW_TOKENS, ROUNDS = 128, 3
CHAT = "/v1/chat/completions"
NUMBERS = count(100)  # No two prompts are equal.


def messages() -> list[dict[str, str]]:
    return [{"role": "user", "content": f"Story {next(NUMBERS)}: write a long one about a lighthouse."}]


def request(tokens: int, **extra: Any) -> dict[str, Any]:
    return {"messages": messages(), "temperature": 0, "max_tokens": tokens, "logit_bias": {"2": -100}, **extra}


def rate(server: Running, streams: int, **extra: Any) -> float:
    """Tokens a second over whole requests, prompt and HTTP included."""
    started = time.perf_counter()
    with ThreadPoolExecutor(streams) as clients:
        tokens = sum(clients.map(lambda _: server.stream(CHAT, request(NEW_TOKENS, **extra))[2], range(streams)))
    assert tokens == streams * NEW_TOKENS
    return tokens / (time.perf_counter() - started)


def time_server(name: str, server: Running, rounds: int = ROUNDS, **extra: Any) -> None:
    server.stream(CHAT, request(8, **extra))
    rates = {
        f"streams_{streams}": statistics.median(rate(server, streams, **extra) for _ in range(rounds))
        for streams in (1, 8)
    }
    report(name, **rates, peak_mb=server.peak_mb())


def time_generate() -> None:
    tokenizer, model = AutoTokenizer.from_pretrained(LM), AutoModelForCausalLM.from_pretrained(LM, dtype=torch.float32)

    def once(streams: int, tokens: int = NEW_TOKENS, **options: Any) -> float:
        inputs = tokenizer.apply_chat_template(
            [messages() for _ in range(streams)], add_generation_prompt=True, return_tensors="pt"
        )
        started = time.perf_counter()
        model.generate(**inputs, max_new_tokens=tokens, min_new_tokens=tokens, do_sample=False, **options)
        return streams * tokens / (time.perf_counter() - started)

    once(1, 8)
    rates = {"streams_1": statistics.median(once(1) for _ in range(ROUNDS)), "streams_8": once(8)}
    report("generate", **rates, peak_mb=resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10)
    report("generate, no cache", streams_1=once(1, use_cache=False))


def time_llama_cpp(programs: Path, work: Path) -> None:
    from gguf_file import write_gguf

    files = {"F32": work / "f32.gguf", "Q8_0": work / "q8.gguf"}
    if not files["Q8_0"].exists():
        write_gguf(LM, files["F32"])
        subprocess.run(
            [programs / "llama-quantize", files["F32"], files["Q8_0"], "Q8_0"], check=True, capture_output=True
        )
    for kind, file in files.items():
        flags = ["-m", file, "-t", torch.get_num_threads(), "--parallel", 8, "-c", 4096]
        with servers.start(programs / "llama-server", *flags) as server:
            time_server(f"llama.cpp {kind}", server)


def time_first_tokens(name: str, server: Running, data: Path) -> None:
    def first_token(kind: str, file: str, question: str) -> float:
        parts = [{"type": kind, kind: {"url": data_uri(file)}}, {"type": "text", "text": question}]
        sent, times, _ = server.stream(CHAT, {"messages": [{"role": "user", "content": parts}], "max_tokens": 1})
        return times[0] - sent

    clips = [row["speech_audios"][0] for row in read_rows(data / "sentences/train.jsonl")[:3]]
    photos = [row["images"][0] for row in read_rows(data / "flowers/train.jsonl")[:3]]
    waits = {"audio": [first_token("audio_url", clip, "What is said?") for clip in clips]}
    for label, question in (("photo", "What is this?"), ("follow_up", "Which colours does it have?")):
        waits[label] = [first_token("image_url", photo, question) for photo in photos]
    report(name, **{f"first_token_{label}": statistics.median(values) for label, values in waits.items()})


def time_long_answer(name: str, server: Running) -> None:
    _, times, _ = server.stream(CHAT, request(1050, logprobs=True))  # With logprobs every token is an event.
    costs = {f"ms_at_{at}": 1000 * (times[at + 40] - times[at - 40]) / 80 for at in (100, 500, 1000)}
    report(name, **costs)


if __name__ == "__main__":
    flags = parser(__doc__)
    flags.add_argument("--llama_cpp", type=Path, help="The folder with llama-server and llama-quantize.")
    flags.add_argument("--vllm", type=Path, help="The vllm program.")
    flags.add_argument("--checkpoint", default="smol-digits", help=f"Any checkpoint on {LM}.")
    arguments = flags.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    time_generate()
    for bits in (32, 16, 8):
        with servers.ours(arguments.checkpoint, "--load_bits", bits) as running:
            time_server(f"ours, {bits} bits", running)
            if bits == 32:
                time_long_answer("ours, 32 bits", running)
    if arguments.llama_cpp:
        time_llama_cpp(arguments.llama_cpp, arguments.work)
    if arguments.vllm:
        with servers.vllm(arguments.vllm, LM) as running:
            time_server("vLLM float32", running, rounds=1, model=LM)
    with servers.ours("smol-omni") as running:
        time_first_tokens("smol-omni", running, arguments.data)
