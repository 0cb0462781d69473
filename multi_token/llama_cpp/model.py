"""A language model whose weights are only in a GGUF file, which is made once and checked at every start."""

import contextlib
import functools
import logging
import os
from pathlib import Path

import gguf
import torch
from filelock import FileLock
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput

from multi_token.digests import digest, path_digest
from multi_token.errors import BackendError, MultiTokenError, require_package
from multi_token.inputs.feature_cache import cache_folder
from multi_token.llama_cpp import conversion
from multi_token.llama_cpp.conversion import context_of
from multi_token.llama_cpp.engine import LlamaCppEngine
from multi_token.llama_cpp.library import BATCH_TOKENS, Context, Input, Weights
from multi_token.loading.description import ModelDescription
from multi_token.loading.hardware import Precision
from multi_token.model import MultimodalLM
from multi_token.outputs import writing_to
from multi_token.settings.serving import EngineSettings

logger = logging.getLogger(__name__)
TOLERANCES = {32: 0.02, 16: 0.02, 8: 0.15, 4: 0.7}  # Of the logits' spread. Keys and values have 16 bits in each.
_PROBE_TOKENS, _SHARED = 12, 7
_LIMIT, _DEFAULT_GB = "MULTI_TOKEN_GGUF_CACHE_GB", 20


class _MappedEmbedding(nn.Module):
    def __init__(self, file: Path) -> None:
        super().__init__()
        self.table = next(tensor for tensor in gguf.GGUFReader(file).tensors if tensor.name == "token_embd.weight")
        self.num_embeddings = len(self.table.data)
        self.kind = nn.Parameter(torch.zeros(1), requires_grad=False)  # A model's dtype is its first parameter's.

    def forward(self, ids: Tensor) -> Tensor:
        rows = gguf.dequantize(self.table.data[ids.flatten().numpy()], self.table.tensor_type)
        return torch.from_numpy(rows).view(*ids.shape, -1)


class GgufLM(nn.Module):
    def __init__(self, file: Path, config: PreTrainedConfig, *, offloaded: bool) -> None:
        super().__init__()
        self.config, self.context = config, context_of(config)
        self.weights = Weights(file, offloaded=offloaded)
        self.embeddings = _MappedEmbedding(file)

    def get_input_embeddings(self) -> nn.Module:
        return self.embeddings

    def create_engine(self, model: MultimodalLM, settings: EngineSettings) -> LlamaCppEngine:
        return LlamaCppEngine(model, settings)

    def forward(self, inputs_embeds: Tensor, logits_to_keep: int | Tensor = 0, **others: object) -> CausalLMOutput:
        """Each row alone and from its start, as a loss needs them. Answers come from the engine."""
        if given := [name for name, value in others.items() if value is not None and value is not False]:
            raise MultiTokenError(f"With the llama.cpp back end, forward takes no {given[0]}. Use chat or predict.")
        rows, length = inputs_embeds.shape[:2]
        if length > self.context:
            raise MultiTokenError(f"A row has {length} tokens, and llama.cpp runs this model up to {self.context}.")
        is_mask = isinstance(logits_to_keep, Tensor) and logits_to_keep.dtype == torch.bool
        wanted = torch.zeros(rows, length, dtype=torch.bool)
        if isinstance(logits_to_keep, int):
            wanted[:, -logits_to_keep:] = True
        else:
            wanted[logits_to_keep if is_mask else (slice(None), logits_to_keep)] = True
        context = Context(self.weights, tokens=length, sequences=1)
        logits = []
        for row, scored in zip(inputs_embeds.float().contiguous(), wanted, strict=True):
            context.keep(0, 0)
            for start in range(0, length, BATCH_TOKENS):
                chunk = slice(start, start + BATCH_TOKENS)
                logits.append(context.feed([Input(0, start, row[chunk], scored[chunk].nonzero()[:, 0].tolist())]))
        return CausalLMOutput(logits=torch.cat(logits).view(1 if is_mask else rows, -1, self.weights.vocabulary))


def llama_cpp_precision(config: PreTrainedConfig, bits: int | None, device: torch.device) -> Precision:
    """With this, a model is built around llama.cpp."""
    if reason := conversion.obstacle(config.get_text_config()):
        raise MultiTokenError(f"--backend llama.cpp cannot run this model: {reason}. Use --backend torch.")
    require_package("llama_cpp", needed_for="--backend llama.cpp", install='"multi-token[llama]"')
    convert = functools.partial(_run_in_llama_cpp, bits=bits or 16, offloaded=device.type != "cpu")
    return Precision(bits or 16, torch.float32, "gguf", merge_adapter=True, convert=convert)


def _run_in_llama_cpp(lm: PreTrainedModel, description: ModelDescription, *, bits: int, offloaded: bool) -> GgufLM:
    """The model that was given is used up."""
    file = cache_folder("gguf") / f"{_key(lm.config, description)[:32]}-{bits}.gguf"
    file.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(file.with_suffix(".lock")):
        if not (file.exists() and file.with_suffix(".logits").exists()):
            logger.info("Writing %s. This is done once.", file)
            _evict(file, needed=lm.num_parameters() * bits // 8)
            with writing_to(file):
                _convert(conversion.without_wrapper(lm), file, bits)
        with contextlib.suppress(OSError):
            file.touch()
        _evict(file, needed=file.stat().st_size)
        try:
            converted = GgufLM(file, lm.config, offloaded=offloaded)
            _check(converted, load_file(file.with_suffix(".logits"))["logits"], TOLERANCES[bits])
        except BackendError as error:
            raise BackendError(f"{error} Delete {file} to have it made again, or use --backend torch.") from error
    return converted


def _evict(kept: Path, *, needed: int) -> None:
    """Removes the files that were used longest ago, until `needed` bytes fit. A model that is running stays mapped."""
    try:
        room = float(os.environ.get(_LIMIT) or _DEFAULT_GB) * 1e9 - needed
    except ValueError as error:
        raise MultiTokenError(f"{_LIMIT} must be a number of gigabytes.") from error
    others = []
    for file in (*kept.parent.glob("*.gguf"), *kept.parent.glob("*.partial")):
        with contextlib.suppress(OSError):  # Another process may have removed it.
            others += [(file.stat().st_mtime, file.stat().st_size, file)] if file != kept else []
    for _, size, file in sorted(others, reverse=True):
        room -= size
        if room < 0:
            with contextlib.suppress(OSError), FileLock(file.with_suffix(".lock"), timeout=0):
                file.unlink()
                file.with_suffix(".logits").unlink()


def _key(config: PreTrainedConfig, description: ModelDescription) -> str:
    name, revision = description.weights_source
    base = path_digest(Path(name)) if Path(name).is_dir() else (name, revision, config.to_json_string())
    code = [path_digest(Path(__file__).with_name(file)) for file in ("conversion.py", "model.py")]
    return digest((base, description.base.config, code, description.adapter and description.adapter.digest()))


def _probe(config: PreTrainedConfig) -> Tensor:
    return torch.arange(_PROBE_TOKENS) * 7 + config.vocab_size // 50


def _convert(lm: PreTrainedModel, file: Path, bits: int) -> None:
    partial = file.with_suffix(".partial")
    try:
        conversion.write_lm(lm, partial, bits)
        file.unlink(missing_ok=True)
        save_file({"logits": float32_logits(lm, _probe(lm.config))}, file.with_suffix(".logits"))
        partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)


@torch.no_grad()
def float32_logits(lm: PreTrainedModel, ids: Tensor) -> Tensor:
    """Each layer is widened for its turn and then dropped, so the model is used up."""

    def widen(layer: nn.Module, _: object) -> None:
        layer.float()

    def drop(layer: nn.Module, *_: object) -> None:
        layer.to("meta")

    for name, module in (*lm.model.named_children(), ("lm_head", lm.lm_head)):
        if name != "layers":
            module.float()
    for layer in lm.model.layers:
        layer.register_forward_pre_hook(widen)
        layer.register_forward_hook(drop)
    return lm.eval()(ids[None], use_cache=False).logits[0].contiguous()


def _check(lm: GgufLM, expected: Tensor, tolerance: float) -> None:
    """As the engine feeds it: embeddings, and then tokens in another sequence that shares their start."""
    ids = _probe(lm.config)
    context = Context(lm.weights, tokens=_PROBE_TOKENS, sequences=2)
    first = context.feed([Input(0, 0, lm.embeddings(ids[:_SHARED]), range(_SHARED))])
    context.share(0, 1, _SHARED)
    rest = context.feed([Input(1, _SHARED, ids[_SHARED:].tolist(), range(_PROBE_TOKENS - _SHARED))])
    error = float((torch.cat([first, rest]) - expected).std(-1).mean() / expected.std(-1).mean())
    logger.debug("llama.cpp's logits are off by %.3g of their spread.", error)
    if not error <= tolerance:
        raise BackendError(f"llama.cpp's logits differ from torch's by {error:.0%} of their spread.")
