"""Our server beside transformers' generate, llama.cpp and vLLM: one model, the same lengths, one run.

The contenders take turns in every round, so that a machine whose speed drifts treats them alike.
"""

import contextlib
import functools
import multiprocessing
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from itertools import count, product
from pathlib import Path
from typing import Any

import servers
import torch
from common import LM, parser, peak_mb, read_rows, report
from servers import Running, data_uri
from transformers import AutoModelForCausalLM, AutoTokenizer

NEW_TOKENS = 128
NEVER_STOP = {"logit_bias": {"2": -100}}
NO_DRAFTS = ("--drafts", False)  # A small model that may not stop repeats itself, which would flatter them.
KINDS = {"F32": 32, "Q8_0": 8}
CHAT = "/v1/chat/completions"
NUMBERS = count(100)  # No two prompts are equal.


def messages() -> list[dict[str, str]]:
    return [{"role": "user", "content": f"Story {next(NUMBERS)}: write a long one about a lighthouse."}]


def request(tokens: int, **extra: Any) -> dict[str, Any]:
    return {"messages": messages(), "temperature": 0, "max_tokens": tokens, **NEVER_STOP, **extra}


def serve_streams(server: Running, streams: int, tokens: int) -> None:
    server.resume()
    with ThreadPoolExecutor(streams) as clients:
        counts = list(clients.map(lambda _: server.stream(CHAT, request(tokens, model=LM))[2], range(streams)))
    server.pause()
    assert counts == [tokens] * streams


def load_generate() -> Callable[..., None]:
    tokenizer, model = AutoTokenizer.from_pretrained(LM), AutoModelForCausalLM.from_pretrained(LM, dtype=torch.float32)

    def generate(streams: int, tokens: int, **options: Any) -> None:
        inputs = tokenizer.apply_chat_template(
            [messages() for _ in range(streams)], add_generation_prompt=True, return_tensors="pt"
        )
        model.generate(**inputs, max_new_tokens=tokens, min_new_tokens=tokens, do_sample=False, **options)

    return generate


def llama_cpp_servers(programs: Path, work: Path, parallel: int = 8) -> dict[str, Any]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as apart:  # From generate's peak memory.
        files = {
            kind: apart.submit(servers.gguf_file, "smol-digits", bits, work).result() for kind, bits in KINDS.items()
        }
    flags = ["-t", torch.get_num_threads(), "--parallel", parallel, "-c", 4096]
    return {
        f"llama.cpp {kind}": servers.start(programs / "llama-server", "-m", file, *flags)
        for kind, file in files.items()
    }


def rate(run: Callable[[int, int], None], streams: int) -> float:
    """Tokens a second over whole requests, prompt and HTTP included."""
    started = time.perf_counter()
    run(streams, NEW_TOKENS)
    return streams * NEW_TOKENS / (time.perf_counter() - started)


def compare(unstarted: dict[str, Any], rounds: int) -> None:
    generate = load_generate()
    contenders, running = {"generate": generate}, {}
    with contextlib.ExitStack() as stack:
        for name, server in unstarted.items():
            running[name] = stack.enter_context(server)
            stack.callback(running[name].resume)
            running[name].pause()
            contenders[name] = functools.partial(serve_streams, running[name])
        for run in contenders.values():
            run(8, 4)
        rates = defaultdict(list)
        for _, streams, name in product(range(rounds), (1, 8), contenders):
            rates[name, streams].append(round(rate(contenders[name], streams), 1))
            print(f"{name}, {streams} at once: {rates[name, streams]}", file=sys.stderr)
        for name in contenders:
            medians = {f"streams_{streams}": statistics.median(rates[name, streams]) for streams in (1, 8)}
            peak = running[name].peak_mb() if name in running else peak_mb()
            report(name, **medians, peak_mb=peak, rounds=[rates[name, 1], rates[name, 8]])
    report("generate, no cache", streams_1=rate(functools.partial(generate, use_cache=False), 1))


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


def time_long_answers(running: dict[str, Running]) -> None:
    answers = defaultdict(list)
    for _, name in product(range(3), running):  # With logprobs every token is an event.
        answers[name].append(running[name].stream(CHAT, request(1100, logprobs=name.startswith("ours")))[1])
    for name, at in product(running, (100, 500, 1000)):
        report(name, at=at, ms_a_token=statistics.median(1000 * (t[at + 40] - t[at - 40]) / 80 for t in answers[name]))


if __name__ == "__main__":
    flags = parser(__doc__)
    flags.add_argument("--llama_cpp", type=Path, help="The folder with llama-server. It also adds our back end on it.")
    flags.add_argument("--vllm", type=Path, help="The vllm program.")
    flags.add_argument("--lora", help=f"A checkpoint with LoRA on {LM}. Merged, its weights need all 32 bits.")
    flags.add_argument("--baseline", type=Path, help="A checkout of another version, to run beside this one.")
    flags.add_argument("--rounds", type=int, default=3)
    arguments = flags.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    chosen = {f"ours, {bits} bits": servers.ours("smol-digits", "--load_bits", bits, *NO_DRAFTS) for bits in (32, 8)}
    if arguments.lora:
        chosen["ours, 32 bits, LoRA"] = servers.ours(arguments.lora, "--load_bits", 32, *NO_DRAFTS)
    for bits in (32, 8) if arguments.baseline else ():
        chosen[f"baseline, {bits} bits"] = servers.ours(
            "smol-digits", "--load_bits", bits, *NO_DRAFTS, code=arguments.baseline
        )
    if arguments.llama_cpp:
        chosen["ours, llama.cpp, 8 bits"] = servers.ours("smol-digits", "--backend", "llama.cpp", "--load_bits", 8)
        chosen |= llama_cpp_servers(arguments.llama_cpp, arguments.work)
    if arguments.vllm:
        chosen["vLLM float32"] = servers.vllm(arguments.vllm, LM)
    compare(chosen, arguments.rounds)
    with contextlib.ExitStack() as stack:
        long = {"ours, 32 bits": stack.enter_context(servers.ours("smol-digits", *NO_DRAFTS))}
        if arguments.llama_cpp:
            peer = llama_cpp_servers(arguments.llama_cpp, arguments.work, parallel=1)["llama.cpp F32"]
            long["llama.cpp F32"] = stack.enter_context(peer)
        time_long_answers(long)
    with servers.ours("smol-omni") as running:
        time_first_tokens("smol-omni", running, arguments.data)
