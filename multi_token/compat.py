"""Every use of another library's private names. tests/test_compat.py fails when one of them changes."""

import copy
import functools
import http.client
import importlib.util
import itertools
import logging
import socket
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from multi_token.errors import AccessError

if TYPE_CHECKING:
    from sacrebleu.metrics.base import Metric
    from transformers import ClapFeatureExtractor, PreTrainedModel, Trainer, TrainingArguments
else:
    Trainer = object  # For type checkers only: importing it takes seconds.

Inputs = TypeVar("Inputs")
ModuleType = TypeVar("ModuleType", bound=nn.Module)


# The standard library


def open_sockets_with(
    connection: http.client.HTTPConnection, opener: Callable[[tuple[str, int]], socket.socket]
) -> None:
    """Makes `opener` open the connection's socket. Where that cannot be made sure of, no request is sent."""
    refusal = AccessError("URLs cannot be checked on this version of Python, so none is fetched. Send a data: URI")
    if not hasattr(connection, "_create_connection"):
        raise refusal
    opened, connect = [], connection.connect

    def create_connection(address: tuple[str, int], *_: object) -> socket.socket:
        opened.append(address)
        return opener(address)

    def checked_connect() -> None:
        connect()
        if not opened:
            connection.close()
            raise refusal

    vars(connection).update(_create_connection=create_connection, connect=checked_connect)


# torch


def shallow_copy(module: ModuleType) -> ModuleType:
    """Shares every weight and child with `module`, but replacing one of them in the copy leaves `module` alone."""
    twin = copy.copy(module)
    for table in ("_modules", "_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks"):
        vars(twin)[table] = copy.copy(vars(module)[table])
    vars(twin).pop("forward", None)  # accelerate wraps it, bound to the original, to bring its inputs to its card.
    if (hook := vars(module).get("_hf_hook")) is not None:

        def forward(*args: object, **kwargs: object) -> object:
            args, kwargs = hook.pre_forward(twin, *args, **kwargs)
            return hook.post_forward(twin, type(twin).forward(twin, *args, **kwargs))

        vars(twin)["forward"] = functools.wraps(type(twin).forward.__get__(twin))(forward)
    return twin


def replace_child(module: nn.Module, name: str, child: nn.Module) -> None:
    """Also where a property of that name hands the child out, as in peft's wrappers."""
    module._modules[name] = child


def has_pre_hook(module: nn.Module, hook: object) -> bool:
    return hook in module._forward_pre_hooks.values()


def times_changed(tensor: Tensor) -> int:
    """How often the tensor has been changed in place, as far as autograd has seen."""
    return 0 if tensor.is_inference() else tensor._version


def unwrapped_name(name: str) -> str:
    """A parameter's name without what activation checkpointing and torch.compile put into it."""
    return name.replace("_checkpoint_wrapped_module.", "").replace("_orig_mod.", "")


def onednn_linear(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    """A linear layer whose weights are laid out once, in the order that oneDNN reads them."""
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, 8)
    linear = torch.ops.mkldnn._linear_pointwise.default
    return lambda inputs: linear(inputs, packed, bias, "none", [], "")


def has_native_bfloat16() -> bool:
    return torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.cpu._is_avx512_bf16_supported()


class FollowsDevice(nn.Module):
    """A module that hears of `.to(device)`, `.cuda()` and `.cpu()`, for weights that it keeps outside its tree."""

    device: torch.device

    def move_to(self, device: torch.device) -> None:
        raise NotImplementedError

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "FollowsDevice":
        device = fn(torch.empty(0, device=self.device)).device
        if device != self.device:
            self.move_to(device)
        return super()._apply(fn, recurse)


# transformers


class WrapsStockModel:
    """Tells transformers that attention and sharding are the inner model's business."""

    _supports_sdpa = _supports_flash_attn = _supports_flex_attn = _supports_attention_backend = True

    def shard_like(self, lm: "PreTrainedModel") -> None:
        self._no_split_modules = getattr(lm, "_no_split_modules", None)


def use_one_gpu(arguments: "TrainingArguments") -> None:
    arguments._n_gpu = 1


def attention_name(lm: "PreTrainedModel") -> str:
    return lm.config._attn_implementation


def frame_counter(encoder: "PreTrainedModel") -> Callable[[Tensor], Tensor]:
    """From numbers of samples to the numbers of frames that wav2vec2 or its kin makes of them. Holds no weights."""
    return functools.partial(type(encoder)._get_feat_extract_output_lengths, SimpleNamespace(config=encoder.config))


def whole_spectrogram(extractor: "ClapFeatureExtractor", waveform: np.ndarray) -> np.ndarray:
    """CLAP's mel spectrogram, before it is cropped at random."""
    return extractor._np_extract_fbank_features(waveform, extractor.mel_filters)


class TrainerHooks(Trainer):
    """Public names for the private steps of Trainer. List it before Trainer among the bases.

    A subclass writes `train_sampler`, `save_checkpoint`, `resume_weights`, `note_best` and `load_best_model`, and may
    replace `save_optimizer` and `load_optimizer`.
    """

    def _get_train_sampler(self, train_dataset: object = None) -> torch.utils.data.Sampler:
        return self.train_sampler()

    def _save_checkpoint(self, model: nn.Module, trial: object) -> None:
        self.save_checkpoint()

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        self.resume_weights(Path(resume_from_checkpoint))

    def _load_best_model(self) -> None:
        self.load_best_model()

    def _load_optimizer_and_scheduler(self, checkpoint: str) -> None:
        self.load_optimizer(Path(checkpoint))

    def _determine_best_metric(self, metrics: object, trial: object) -> bool:
        return self.note_best()

    def save_optimizer(self, folder: Path) -> None:
        super()._save_optimizer_and_scheduler(str(folder))

    def load_optimizer(self, folder: Path) -> None:
        super()._load_optimizer_and_scheduler(str(folder))

    def save_scaler_and_random_state(self, folder: Path) -> None:
        super()._save_scaler(str(folder))
        super()._save_rng_state(str(folder))

    def inputs_on_device(self, inputs: Inputs) -> Inputs:
        return super()._prepare_inputs(inputs)


# sacrebleu


def corpus_statistics(
    metric: "Metric", predictions: Sequence[str], references: Sequence[Sequence[str]]
) -> tuple[list[list[int]], Callable[[np.ndarray], float]]:
    """Each row's counts, and the corpus score as a function of their sums."""
    streams = list(itertools.zip_longest(*references))  # It passes over the None of a row that has fewer.
    counts = metric._extract_corpus_statistics(predictions, streams)
    return counts, lambda totals: metric._compute_score_from_stats(totals.tolist()).score


# DeepSpeed and bitsandbytes


def is_zero3_shard(parameter: nn.Parameter) -> bool:
    return hasattr(parameter, "ds_id")


def import_bitsandbytes_offline() -> None:
    """On a CPU with bfloat16 arithmetic it fetches a kernel from the hub as it is imported, which peft always does."""
    if "bitsandbytes" in sys.modules or not has_native_bfloat16() or not importlib.util.find_spec("bitsandbytes"):
        return
    hub_kernels, log = sys.modules.pop("kernels", None), logging.getLogger("bitsandbytes.backends.cpu.ops")
    sys.modules["kernels"], log.disabled = None, True  # type: ignore[assignment]
    try:
        importlib.import_module("bitsandbytes")
    finally:
        del sys.modules["kernels"]
        sys.modules.update({"kernels": hub_kernels} if hub_kernels else {})
        log.disabled = False


def limit_repacking(lm: nn.Module, *, training: bool) -> None:
    """On a CPU with AVX-512, bitsandbytes repacks a 4-bit layer the first time that it runs without gradients.

    No gradient passes through it afterwards, and the repacking fails unless the layer is made of whole blocks.
    """
    for layer in lm.modules():
        if isinstance(layer, nn.Linear) and getattr(layer, "support_avx512bf16_for_cpu", False):
            whole_blocks = not (layer.out_features % 32 or layer.in_features % 64)
            vars(layer)["support_avx512bf16_for_cpu"] = whole_blocks and not training
