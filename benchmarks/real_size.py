"""Trains and serves a random model of Mistral-7B's shape, with an encoder of whisper-small's. It needs no network."""

import argparse
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import servers
import soundfile
import torch
from common import make_row, report, write_rows
from random_models import MISTRAL_7B, write_lm, write_whisper

PARAMETERS = 7.24e9
REQUEST = {
    "messages": [{"role": "user", "content": "Hi"}],
    "temperature": 0,
    "max_tokens": 24,
    "logit_bias": {"2": -100},
}


def train(name: str, code: Path, work: Path) -> None:
    """One LoRA step on a row of six tokens, one of them a sound's."""
    soundfile.write(work / "clip.wav", np.sin(np.arange(2_000) / 5), 16_000)
    flags = {
        "model_name_or_path": write_lm(work / "mistral", **MISTRAL_7B),
        "encoder_name_or_path": write_whisper(work / "whisper"),
        "dataset_path": write_rows(work / "rows.jsonl", [make_row("<speech>?", "no", speech_audios=["clip.wav"])]),
        "output_dir": work / name,
        **{"objective": "sft", "modality_builder": "speech", "bits": 16},
        **{"max_steps": 1, "warmup_steps": 0, "save_strategy": "no"},
    }
    words, environment = servers.command(
        code, "train", *(f"--{key}={value}" for key, value in flags.items()), "--overwrite_output_dir"
    )
    subprocess.run(words, env=environment, check=True, stdout=sys.stderr)
    last = json.loads((work / name / "trainer_state.json").read_text())["log_history"][-1]
    report(name, step_seconds=last["train_runtime"], loss=last["train_loss"])


def tokens_a_second(server: servers.Running) -> float:
    """Between the first token and the last. With logprobs every token is an event."""
    _, times, _ = server.stream("/v1/chat/completions", {**REQUEST, "logprobs": True})
    return 16 / (times[19] - times[3])


def serve(name: str, code: Path, work: Path, bits: int, peer: Path | None = None) -> None:
    own = ["--drafts", False] if name == "ours" else []  # A random model repeats itself, which would flatter drafts.
    started = time.monotonic()
    with servers.ours(work / "ours", "--load_bits", bits, *own, code=code) as server:
        ready, rate = time.monotonic() - started, tokens_a_second(server)
        clip = {"type": "audio_url", "audio_url": {"url": servers.data_uri(work / "clip.wav")}}
        server.stream("/v1/chat/completions", {"messages": [{"role": "user", "content": [clip]}], "max_tokens": 2})
        engine, weights_gb = json.load(server.get("/health"))["engine"], PARAMETERS * bits / 8e9
        figures = {
            "ready_seconds": round(ready),
            "tokens_a_second": round(rate, 2),
            "peak_gb": round(server.peak_mb() * 2**20 / 1e9, 2),
        }
        report(name, bits=bits, engine=engine, **figures, weights_gb=weights_gb)
        if peer:
            beside_llama_cpp(server, peer, work)


def beside_llama_cpp(ours: servers.Running, programs: Path, work: Path) -> None:
    file = servers.gguf_file(work / "ours", 8, work)
    with servers.start(
        programs / "llama-server", "-m", file, "-t", torch.get_num_threads(), "-c", 512, "--parallel", 1
    ) as peer:
        rates = [[round(tokens_a_second(server), 2) for server in (ours, peer)] for _ in range(4)][1:]
    report(
        "8 bits against llama.cpp Q8_0",
        ratio=statistics.median(first / second for first, second in rates),
        rounds=rates,
    )


if __name__ == "__main__":
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--work", type=Path, default=Path("runs/benchmarks/real_size"), help="It needs 25 GB.")
    flags.add_argument("--bits", type=int, nargs="*", default=[16, 8, 4])
    flags.add_argument("--baseline", type=Path, help="A checkout of another version, to run beside this one.")
    flags.add_argument("--llama_cpp", type=Path, help="The folder with llama-server.")
    flags.add_argument("--serve_only", action="store_true", help="Use the model that an earlier run trained.")
    arguments = flags.parse_args()
    here, work = servers.HERE, arguments.work.resolve()
    work.mkdir(parents=True, exist_ok=True)
    if not arguments.serve_only:
        train("ours", here, work)
    for bits in arguments.bits:
        serve("ours", here, work, bits, arguments.llama_cpp if bits == 8 else None)
    if arguments.baseline:
        train("baseline", arguments.baseline, work)
        for bits in (bits for bits in arguments.bits if bits > 4):
            serve("baseline", arguments.baseline, work, bits)
