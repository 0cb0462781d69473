"""Training and decoding at Mistral-7B's shape, beside transformers and any installed vLLM. It needs no network."""

import argparse
import gc
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import peft
import servers
import torch
import transformers as tf
from common import make_row, report
from random_models import MISTRAL_7B, SMALL, write_lm

import multi_token

STEPS, BATCH, TOKENS = 6, 4, 64
VECTOR = [{"builder": "vector", "size": 2}]


def now() -> float:
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return time.monotonic()


def decoding(model: multi_token.Model) -> dict[int, float]:
    """Each side's second round, prompts included. The answers are sampled, since a random model's would repeat."""
    rates = {}
    for streams in (1, 16):
        rows = [{"vector": [number, 1], "prompt": "Tell a story."} for number in range(streams)]
        ids = model.prepare(rows)["input_ids"].to(model.device)
        for _ in range(2):
            started = now()
            model.predict(rows, max_new_tokens=TOKENS, logit_bias={2: -100}, temperature=1)
            between = now()
            model.stock_lm.generate(ids, min_new_tokens=TOKENS, max_new_tokens=TOKENS, do_sample=True, top_k=0)
            rates[streams], stock = (streams * TOKENS / seconds for seconds in (between - started, now() - between))
        report("tokens a second", streams=streams, ours=rates[streams], generate=stock, ratio=rates[streams] / stock)
    return rates


def training(base: Path, characters: int) -> None:
    """LoRA of rank 16. The first step is left out."""
    times = []

    class Clock(tf.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            times.append(now())

    rows = [make_row("<vector>", "x" * characters, vectors=[[number, 1]]) for number in range(STEPS * BATCH)]
    flags = {"objective": "sft", "max_steps": STEPS, "per_device_train_batch_size": BATCH}
    model = multi_token.train(multi_token.create(base, VECTOR), rows, callbacks=[Clock()], **flags).model
    ids, dtype = model.prepare(rows[:BATCH])["input_ids"].to(model.device), model.dtype
    del model
    gc.collect()
    stock = tf.AutoModelForCausalLM.from_pretrained(base, dtype=dtype, device_map=ids.device, use_kernels=False)
    lm = peft.get_peft_model(stock, peft.LoraConfig(r=16, target_modules="all-linear")).train()
    optimizer = torch.optim.AdamW([weight for weight in lm.parameters() if weight.requires_grad], fused=True)
    for _ in range(STEPS):
        with torch.autocast(ids.device.type, dtype, enabled=dtype != torch.float32):
            loss = lm(ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        times.append(now())
    ours, plain = ((own[-1] - own[0]) / (STEPS - 1) for own in (times[:STEPS], times[STEPS:]))
    report("seconds a LoRA step", tokens=ids.numel(), ours=ours, plain_loop=plain, ratio=plain / ours)


def beside_vllm(program: str, base: Path, ours: dict[int, float]) -> None:
    body = {"prompt": "Tell a story.", "max_tokens": TOKENS, "ignore_eos": True, "temperature": 1}
    with servers.start(
        program,
        "serve",
        base,
        "--max-model-len",
        1024,
        "--gpu-memory-utilization",
        0.6,
        environment=servers.local_vllm(),
    ) as server:
        for streams in ours:
            for _ in range(2):
                started = now()
                with ThreadPoolExecutor(streams) as clients:
                    list(clients.map(lambda _: server.post("/v1/completions", body).read(), range(streams)))
                rate = streams * TOKENS / (now() - started)
            report("tokens a second", streams=streams, vllm=rate, ratio=ours[streams] / rate)


if __name__ == "__main__":
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--work", type=Path, default=Path("runs/benchmarks"), help="It needs 15 GB.")
    flags.add_argument("--small", action="store_true", help="Two small layers, to try the script on a CPU.")
    arguments = flags.parse_args()
    shape = {**SMALL, "num_hidden_layers": 2} if arguments.small else MISTRAL_7B
    folder = write_lm(arguments.work / ("two_layers" if arguments.small else "mistral"), **shape)
    speeds = decoding(multi_token.create(folder, VECTOR))
    gc.collect()
    training(folder, 32 if arguments.small else 256)
    gc.collect()
    if torch.cuda.is_available() and (vllm := shutil.which("vllm")):
        torch.cuda.empty_cache()
        beside_vllm(vllm, folder, speeds)
