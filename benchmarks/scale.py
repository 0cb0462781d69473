"""What must hold as the work grows or the machine fills: a large run's start, ten times the usual size, busy cores."""

import argparse
import contextlib
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import av
import numpy as np
import servers
from common import LM, make_row, report, write_rows
from PIL import Image
from random_models import SMALL, write_lm

import multi_token
from multi_token.media.audio import decode_audio
from multi_token.media.excerpt import Excerpt

VECTOR = [{"builder": "vector", "size": 2}]


def seconds_for(work: Callable[[], object]) -> float:
    started = time.monotonic()
    work()
    return time.monotonic() - started


def command(*words: object, code: Path = servers.HERE) -> None:
    words, environment = servers.command(code, *words)
    subprocess.run(words, env=environment, check=True, capture_output=True)


def start(work: Path, rows: int = 200_000) -> None:
    """From the command to the log line that precedes the first step. Each row has a picture file of its own."""
    if not (file := work / f"large_{rows}/rows.jsonl").exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        for number in range(rows):
            Image.new("RGB", (32, 32), number).save(file.parent / f"{number}.png")
        write_rows(file, (make_row("<image> What is this?", f"Picture {n}.", images=[f"{n}.png"]) for n in range(rows)))
    shutil.rmtree(out := work / "large_run", ignore_errors=True)
    flags = ["--model_name_or_path", LM, "--encoder_name_or_path", "facebook/dinov2-small", "--objective", "sft"]
    flags += ["--dataset_path", file, "--output_dir", out, "--save_steps", 1, "--max_steps", 1_000]
    words, environment = servers.command(servers.HERE, "train", *flags)
    figures = {}
    for name, step in (("first", 1), ("resume", 3)):
        started = time.monotonic()
        with subprocess.Popen(words, env=environment, stderr=subprocess.PIPE, text=True) as run:
            next(line for line in run.stderr if "parameters, on" in line)
            figures[name] = round(time.monotonic() - started, 1)
            while not (out / f"checkpoint-{step}").exists() and run.poll() is None:
                time.sleep(0.1)
            run.kill()
    report("seconds to the first step", rows=rows, **figures)


def growth(work: Path) -> None:
    """The cost of one unit at ten times the size, against the usual size. The model is tiny, to hide nothing."""
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "max_position_embeddings": 100_000}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    model = multi_token.create(write_lm(work / "tiny", **{**SMALL, **sizes, **heads, "vocab_size": 512}), VECTOR)
    with av.open(str(recording := work / "long.mp3"), "w") as file:
        stream = file.add_stream("libmp3lame", rate=16_000, layout="mono")
        for _ in range(61):
            frame = av.AudioFrame.from_ndarray(np.float32(np.random.normal(0, 0.1, (1, 60 * 16_000))), "fltp", "mono")
            frame.sample_rate = 16_000
            file.mux(stream.encode(frame))

    def evaluate(count: int) -> float:
        rows = [make_row("<vector>?", "a", vectors=[[count, number]]) for number in range(count)]
        return seconds_for(lambda: multi_token.evaluate(model, rows, max_new_tokens=2, no_shuffled=True)) / count

    def conversation(count: int) -> float:
        turns = [turn for number in range(count) for turn in make_row(f"And {number}?", f"Then {number}.")["messages"]]
        return min(seconds_for(lambda: model.prepare([{"messages": turns}])) for _ in range(3)) / count

    def stretches(offset: int) -> float:
        return seconds_for(
            lambda: [decode_audio(Excerpt(recording, offset + n, offset + n + 5), 16_000) for n in range(100)]
        )

    for measure, usual in ((evaluate, 500), (conversation, 50), (stretches, 350)):
        measure(usual + 1)
        report(measure.__name__, usual=usual, ratio=round(measure(10 * usual) / measure(usual), 2))


@contextlib.contextmanager
def busy_cores() -> Iterator[None]:
    others = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in os.sched_getaffinity(0)]
    try:
        yield
    finally:
        for process in others:
            process.kill()


def busy(work: Path) -> None:
    """Idle and beside one busy process for each core; and idle with OpenMP's own spinning, which we shorten."""
    rows = write_rows(
        work / "few.jsonl", [make_row("<vector> What?", f"Number {n}.", vectors=[[n, 1]]) for n in range(48)]
    )
    flags = ["--model_name_or_path", LM, "--modality_builder", "vector", "--objective", "sft", "--max_steps", 6]
    request = {
        "messages": [{"role": "user", "content": "A story"}],
        "max_tokens": 128,
        "logit_bias": {"2": -100},
    }

    def train() -> float:
        shutil.rmtree(out := work / "busy", ignore_errors=True)
        return seconds_for(lambda: command("train", *flags, "--dataset_path", rows, "--output_dir", out))

    def answer(server: servers.Running) -> float:
        return min(seconds_for(lambda: server.stream("/v1/chat/completions", request)) for _ in range(3))

    with contextlib.ExitStack() as stack:
        server = stack.enter_context(servers.ours("smol-digits", "--drafts", False))
        with busy_cores():
            crowded = np.array([train(), answer(server)])
        idle_training = train()
        os.environ["GOMP_SPINCOUNT"] = "300000"
        spinning_training = train()
        other = stack.enter_context(servers.ours("smol-digits", "--drafts", False))
        answers = np.median([[answer(server), answer(other)] for _ in range(3)], axis=0)
    idle, spinning = np.array([[idle_training, spinning_training], answers]).T
    report(
        "training, serving",
        idle_seconds=idle.round(1).tolist(),
        busy=(crowded / idle).round(2).tolist(),
        idle_against_spinning=(idle / spinning).round(2).tolist(),
    )


if __name__ == "__main__":
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("names", nargs="+", choices=["start", "growth", "busy"])
    flags.add_argument("--work", type=Path, default=Path("runs/benchmarks"))
    arguments = flags.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    for name in arguments.names:
        {"start": start, "growth": growth, "busy": busy}[name](arguments.work.resolve())
