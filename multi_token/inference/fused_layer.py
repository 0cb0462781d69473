"""A decoding step through the commonest kind of layer, in a dozen calls of CPU kernels.

The stock layer takes fifty operations, and in a small model their overhead is half of a token's time.
"""

from collections.abc import Mapping, Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from multi_token.inference import paged_attention
from multi_token.inference.attention import AttentionMetadata
from multi_token.loading import simd
from multi_token.loading.kernels import Kernel, RmsNorm
from multi_token.loading.linear_kernels import LinearKernel

Array = np.ndarray
# By name, since others with the same parts differ only at far positions or for large values, where no check looks.
_CLASSES = {f"{family}DecoderLayer" for family in ("Llama", "Mistral", "Qwen2", "Qwen3", "Qwen3VLText")}
_LINEARS = [*(f"self_attn.{name}_proj" for name in "qkvo"), *(f"mlp.{name}_proj" for name in ("gate", "up", "down"))]
_NORMS = ["input_layernorm", "post_attention_layernorm"]


def fuse(layer: nn.Module) -> None:
    """Does nothing to a layer of another kind. The caller must compare the results with the stock layer's."""
    parts = {name: part.function for name, part in layer.named_modules() if isinstance(part, Kernel)}
    if type(layer).__name__ in _CLASSES and parts.keys() >= {*_LINEARS, *_NORMS}:
        has_whole_vectors = not layer.get_submodule("self_attn").head_dim % simd.LANES  # type: ignore[operator]
        if has_whole_vectors and all(cast(LinearKernel, parts[name]).fits for name in _LINEARS):
            vars(layer)["forward"] = _FusedLayer(layer, parts)


def unfuse(layer: nn.Module) -> None:
    if isinstance(fused := layer.forward, _FusedLayer):
        vars(layer)["forward"] = fused.stock


class _FusedLayer:
    def __init__(self, layer: nn.Module, parts: Mapping[str, object]) -> None:
        attention = vars(layer.get_submodule("self_attn"))
        self.stock, self.index = layer.forward, attention["layer_idx"]
        self.size, self.scale = attention["head_dim"], attention["scaling"]
        self.products = [cast(LinearKernel, parts[name]).product for name in _LINEARS]
        self.norms = [cast(RmsNorm, parts[name]).of for name in _NORMS]
        self.head_norms = [cast(RmsNorm, parts[key]).of for name in "qk" if (key := f"self_attn.{name}_norm") in parts]

    def __call__(self, states: Tensor, *, attention_metadata: AttentionMetadata, **others: object) -> Tensor:
        if not attention_metadata.is_decoding:
            return self.stock(states, attention_metadata=attention_metadata, **others)
        simd.use_torchs_threads()
        to_queries, to_keys, to_values, to_output, gate, up, down = self.products
        rows = np.ascontiguousarray(states.numpy()[0])
        normed = self.norms[0](rows)
        queries, keys, values = to_queries(normed), to_keys(normed), to_values(normed)
        if self.head_norms:
            queries, keys = self.head_norms[0](queries), self.head_norms[1](keys)
        window = cast(Sequence[int | None], others["windows"])[self.index]
        written, readings = attention_metadata.readings(states, window)
        kv_cache = attention_metadata.kv_cache.layers[self.index].numpy()
        cos, sin = cast(tuple[Tensor, Tensor], others["position_embeddings"])
        _rotate_and_store(queries, keys, values, cos.numpy(), sin.numpy(), kv_cache, written.numpy())
        attended, first = np.empty_like(queries), 0
        for reading, count in zip(readings, attention_metadata.sizes, strict=True):
            tokens, reach = slice(first, first := first + count), window or reading.group.length
            paged_attention.on_cpu(
                queries[tokens], kv_cache, *reading.for_cpu, self.size, self.scale, reach, attended[tokens]
            )
        rows = rows + to_output(attended)
        normed = self.norms[1](rows)
        _gate(gate(normed), inner := up(normed))
        rows += down(inner)
        return torch.from_numpy(rows[None])


@simd.compiled
def _rotate(heads: Array, cos: Array, sin: Array) -> None:
    half = len(cos) // 2
    for start in range(0, len(heads), len(cos)):
        for pair in range(half):
            first, second = heads[start + pair], heads[start + half + pair]
            heads[start + pair] = first * cos[pair] - second * sin[pair]
            heads[start + half + pair] = second * cos[half + pair] + first * sin[half + pair]


@simd.compiled
def _rotate_and_store(
    queries: Array, keys: Array, values: Array, cos: Array, sin: Array, kv_cache: Array, rows: Array
) -> None:
    size = cos.shape[2]
    for token in range(len(queries)):
        _rotate(queries[token], cos[0, token], sin[0, token])
        _rotate(keys[token], cos[0, token], sin[0, token])
        for start in range(0, keys.shape[1], size):
            for column in range(size):
                kv_cache[rows[token], 2 * start + column] = keys[token, start + column]
                kv_cache[rows[token], 2 * start + size + column] = values[token, start + column]


@simd.compiled
def _gate(gates: Array, inner: Array) -> None:
    for token in range(len(gates)):
        for column in range(gates.shape[1]):
            inner[token, column] *= gates[token, column] / (np.float32(1) + simd.exp(-gates[token, column]))
