"""What the engine's own choices cost or save: its cache, its sampler, its graphs and its drafts."""

import argparse
import copy
import statistics
import time
from pathlib import Path

import torch
from common import read_rows, report
from random_models import SMALL, write_lm

import multi_token
from multi_token.inference.completion import Completion
from multi_token.inference.frontend import EngineFrontend
from multi_token.inputs.messages import parse_conversation
from multi_token.loading.linear_kernels import LinearKernel, Matrix
from multi_token.settings.sampling import SamplingOptions
from multi_token.settings.serving import EngineSettings

ROUNDS = 3


def random_model(work: Path, vocabulary: int) -> multi_token.Model:
    base = write_lm(work / f"small_{vocabulary}", **SMALL, vocab_size=vocabulary)
    return multi_token.create(base, [{"builder": "vector", "size": 1}])


def ask(frontend: EngineFrontend, text: str, tokens: int, **options: object) -> Completion:
    turns = parse_conversation({"messages": [{"role": "user", "content": text}]}, frontend.processor.modalities)
    return frontend.ask(turns, SamplingOptions.parse({"max_new_tokens": tokens, "logit_bias": {2: -100}, **options}))


@torch.inference_mode()
def decoding_seconds(frontend: EngineFrontend, completions: list[Completion]) -> float:
    """From when all have their first token."""
    engine = frontend.engine
    for completion in completions:
        engine.submit(completion)
    while not all(completion.tokens for completion in completions):
        engine.step()
    started = time.perf_counter()
    while engine.has_work():
        engine.step()
    return time.perf_counter() - started


def cache(work: Path) -> None:
    frontend = EngineFrontend(random_model(work, 49_152), EngineSettings(drafts=False))
    texts = ["x" * 999, *(f"{chr(97 + number)}: what is the time now?" for number in range(15))]
    completions = [ask(frontend, text, 32) for text in texts]
    decoding_seconds(frontend, completions)
    store, tokens = frontend.engine.kv_cache, sum(len(one.prompt.ids) + len(one.tokens) for one in completions)
    needed = tokens * store.bytes_per_block() / store.block_size
    report("cache", tokens=tokens, needed_mb=needed / 1e6, held_mb=store.nbytes / 1e6, ratio=store.nbytes / needed)


def sampling(work: Path) -> None:
    frontend, rounds = EngineFrontend(random_model(work, 150_000), EngineSettings(drafts=False)), []
    for _ in range(ROUNDS + 1):
        kinds = ({}, {"temperature": 1, "top_p": 0.9})
        rounds.append(
            [decoding_seconds(frontend, [ask(frontend, str(n), 32, **kind) for n in range(16)]) for kind in kinds]
        )
    ratio = statistics.median(greedy / sampled for greedy, sampled in rounds[1:])
    report("16 streams with top_p, against greedy", ratio=ratio, greedy_tokens_a_second=16 * 31 / rounds[-1][0])


def graphs(work: Path) -> None:
    model = random_model(work, 49_152)
    recorded, eager = (EngineFrontend(model, EngineSettings(drafts=False, kv_cache_mb=2_000)) for _ in range(2))
    if not recorded.engine.runner.graphs:
        return report("graphs", in_use=False)
    eager.engine.runner.graphs = None
    for streams in (1, 16):
        rounds = [
            [decoding_seconds(one, [ask(one, str(n), 128) for n in range(streams)]) for one in (recorded, eager)]
            for _ in range(ROUNDS + 1)
        ]
        report(
            "graphs, against none",
            streams=streams,
            ratio=statistics.median(plain / quick for quick, plain in rounds[1:]),
        )


def products(work: Path) -> None:
    """All the linear layers of SmolLM2-135M's shape in 8 bits, beside torchao's two ways, which it needs installed."""
    from torchao import quantization

    shapes = [(576, 576), (576, 192), (576, 192), (576, 576), (576, 1536), (576, 1536), (1536, 576)] * 30
    stock = torch.nn.ModuleList(torch.nn.Linear(*shape, bias=False) for shape in shapes).requires_grad_(False)
    sides = {"ours": [LinearKernel(Matrix(layer.weight.detach()), None, 8) for layer in stock]}
    for config in (quantization.Int8WeightOnlyConfig(), quantization.Int8DynamicActivationInt8WeightConfig()):
        quantization.quantize_(layers := copy.deepcopy(stock), config)
        sides[type(config).__name__] = layers
    for tokens in (1, 8, 128):
        inputs, times = {width: torch.randn(tokens, width) for width in (576, 1536)}, {}
        for name, layers in [*sides.items()] * 2:
            started = time.perf_counter()
            for layer, (width, _) in zip(layers, shapes, strict=True):
                layer(inputs[width])
            times[name] = round(1000 * (time.perf_counter() - started), 1)
        report("milliseconds", tokens=tokens, **times)


def drafts(data: Path) -> None:
    model = multi_token.load("smol-omni")
    frontends = [EngineFrontend(model, EngineSettings(drafts=on, prefix_cache_mb=0)) for on in (True, False)]
    decoding, whole, same = [0.0, 0.0], [0.0, 0.0], 0
    rows = read_rows(data / "sentences/train.jsonl")[::37]
    for row in rows:
        question = {
            "messages": [{"role": "user", "content": "Repeat what is said. <speech>"}],
            "speech_audios": row["speech_audios"],
        }
        answers = []
        for index, frontend in enumerate(frontends):
            started = time.perf_counter()
            answers.append(
                frontend.ask(parse_conversation(question, model.modalities), SamplingOptions(max_new_tokens=96))
            )
            decoding[index] += decoding_seconds(frontend, answers[-1:])
            whole[index] += time.perf_counter() - started
        same += answers[0].text == answers[1].text
    report(
        "drafts, against none", decoding=decoding[1] / decoding[0], whole=whole[1] / whole[0], same=same, rows=len(rows)
    )


if __name__ == "__main__":
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("names", nargs="+", choices=["cache", "sampling", "graphs", "products", "drafts"])
    flags.add_argument(
        "--data", type=Path, help="Holds a folder for each dataset. Only `drafts` needs it, or a network."
    )
    flags.add_argument("--work", type=Path, default=Path("runs/benchmarks"))
    arguments = flags.parse_args()
    for chosen in arguments.names:
        {"cache": cache, "sampling": sampling, "graphs": graphs, "products": products, "drafts": drafts}[chosen](
            arguments.data if chosen == "drafts" else arguments.work
        )
