"""Writes a stock language model as a GGUF file, with only a slice of one tensor in memory in float32."""

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Kind
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from multi_token.loading import kernels
from multi_token.loading.linear_kernels import Matrix

KINDS = {32: Kind.F32, 16: Kind.F16, 8: Kind.Q8_0, 4: Kind.Q4_0}
FILE_TYPES = {
    32: gguf.LlamaFileType.ALL_F32,
    16: gguf.LlamaFileType.MOSTLY_F16,
    8: gguf.LlamaFileType.MOSTLY_Q8_0,
    4: gguf.LlamaFileType.MOSTLY_Q4_0,
}
_ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "mistral": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
}


@dataclass(frozen=True)
class Stored:
    matrix: Matrix
    bits: int = 32
    reorder: Callable[[np.ndarray], np.ndarray] = lambda rows: rows

    @classmethod
    def of(cls, weight: Tensor, bits: int = 32) -> "Stored":
        return cls(Matrix(weight.detach()), bits)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.matrix.weight.shape)

    @property
    def kind(self) -> Kind:
        block, _ = gguf.GGML_QUANT_SIZES[KINDS[self.bits]]
        return Kind.F16 if self.shape[-1] % block else KINDS[self.bits]

    def encoded(self) -> np.ndarray:
        return self.reorder(np.concatenate([gguf.quantize(rows, self.kind) for rows in self._slices()]))

    def _slices(self) -> Iterator[np.ndarray]:
        if len(self.shape) == 2:
            return (rows.numpy() for _, rows in self.matrix.slices())
        return iter([self.matrix.weight.float().numpy()])


def finish_file(writer: gguf.GGUFWriter, tensors: Mapping[str, Stored], bits: int) -> None:
    writer.add_file_type(FILE_TYPES[bits])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    for name, stored in tensors.items():
        size = int(np.prod(gguf.quant_shape_to_byte_shape(stored.shape, stored.kind)))
        writer.add_tensor_info(name, stored.shape, np.dtype(np.float32), size, stored.kind)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for stored in tensors.values():
            writer.write_tensor_data(stored.encoded())
    finally:
        writer.close()


def obstacle(config: PreTrainedConfig) -> str | None:
    """Why this language model cannot be converted, if it cannot."""
    if config.model_type not in _ARCHITECTURES:
        return f"the language model is a {config.model_type}, and only {', '.join(_ARCHITECTURES)} are converted"
    has_factors = _ARCHITECTURES[config.model_type] == gguf.MODEL_ARCH.LLAMA
    if (rope := config.rope_parameters["rope_type"]) not in ("default", *(("llama3", "linear") if has_factors else ())):
        return f"the language model has {rope} positions, which are not converted"
    if config.hidden_act != "silu":
        return f"the language model's activation is {config.hidden_act}, where llama.cpp's is silu"
    return "the language model was published quantised" if getattr(config, "quantization_config", None) else None


def context_of(config: PreTrainedConfig) -> int:
    """llama.cpp has no sliding window for these families, so it is right only as far as the window reaches."""
    return min(config.max_position_embeddings, getattr(config, "sliding_window", None) or 2**31)


def without_wrapper(lm: PreTrainedModel) -> PreTrainedModel:
    """Plain LoRA stays in its layers, to be merged as each is written. Any other kind is merged now."""
    if not hasattr(lm, "get_base_model"):
        return lm
    adapted = [module for module in lm.modules() if isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper)]
    return lm.get_base_model() if all(map(kernels.is_linear, adapted)) else lm.float().merge_and_unload()


def _no_vocabulary(writer: gguf.GGUFWriter) -> None:
    writer.add_tokenizer_model("no_vocab")


def write_lm(
    lm: PreTrainedModel, file: Path, bits: int, add_tokenizer: Callable[[gguf.GGUFWriter], None] = _no_vocabulary
) -> None:
    config = lm.config
    architecture = _ARCHITECTURES[lm.config.model_type]
    head_size = lm.model.layers[0].self_attn.head_dim
    writer = gguf.GGUFWriter(file, gguf.MODEL_ARCH_NAMES[architecture])
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(context_of(config))
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(head_size)
    writer.add_value_length(head_size)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_dimension_count(head_size)
    writer.add_rope_freq_base(theta := config.rope_parameters["rope_theta"])
    add_tokenizer(writer)
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    tensors = {}
    if config.rope_parameters["rope_type"] != "default":
        usual = theta ** -(torch.arange(0, head_size, 2) / head_size)
        tensors["rope_freqs.weight"] = Stored.of(usual / lm.model.rotary_emb.inv_freq.float())
    for name, matrix in _weights(lm):
        is_vocabulary = "embed_tokens" in name or "lm_head" in name
        tensor_bits = 32 if matrix.weight.ndim == 1 else max(bits, 8) if is_vocabulary else bits
        is_rotated = architecture == gguf.MODEL_ARCH.LLAMA and ("q_proj" in name or "k_proj" in name)
        order = [functools.partial(_interleaved, head_size)] if is_rotated else []
        tensors[names.get_name(name, try_suffixes=(".weight", ".bias"))] = Stored(matrix, tensor_bits, *order)
    finish_file(writer, tensors, bits)


def _weights(lm: PreTrainedModel) -> Iterator[tuple[str, Matrix]]:
    """By their stock names. A tied output layer is left out."""
    waiting: list[tuple[str, nn.Module]] = [("", lm)]
    while waiting:
        prefix, module = waiting.pop(0)
        if not kernels.is_linear(module):
            yield from (
                (prefix + name, Matrix(weight.detach())) for name, weight in module.named_parameters(recurse=False)
            )
            waiting[:0] = [(f"{prefix}{name}.", child) for name, child in module.named_children()]
        elif (matrix := kernels.matrix_of(module)).updates or module.weight is not lm.get_input_embeddings().weight:
            yield f"{prefix}weight", matrix
            if module.bias is not None:
                yield f"{prefix}bias", Matrix(module.bias.detach())


def _interleaved(head_size: int, rows: np.ndarray) -> np.ndarray:
    """For Llama, llama.cpp rotates neighbouring rows together, and transformers the two halves of a head."""
    return rows.reshape(-1, 2, head_size // 2, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)
