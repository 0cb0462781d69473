"""Quicker linear layers, forward and backward, for a frozen language model on a CPU."""

import contextlib
import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from multi_token import compat
from multi_token.loading import hardware

Function = Callable[[Tensor], Tensor]


class _Frozen(torch.autograd.Function):
    @staticmethod
    def forward(context: BackwardCFunction, inputs: Tensor, forwards: Function, backwards: Function) -> Tensor:
        vars(context).update(backwards=backwards, kind=inputs.dtype)
        return _in_float32(forwards, inputs)

    @staticmethod
    def backward(context: BackwardCFunction, *gradients: Tensor) -> tuple[Tensor, None, None]:
        saved = vars(context)
        return _in_float32(saved["backwards"], gradients[0]).to(saved["kind"]), None, None


def _in_float32(function: Function, inputs: Tensor) -> Tensor:
    with torch.autocast("cpu", enabled=False):
        return function(inputs.reshape(-1, inputs.shape[-1]).float()).to(inputs.dtype).view(*inputs.shape[:-1], -1)


def _widened(weight: Tensor, tokens: int) -> Iterator[tuple[slice, Tensor]]:
    """A slice of rows at a time: for a few tokens a small one, which stays in the processor's cache."""
    step = max(1, (2**18 if tokens <= 16 else 2**21) // weight.shape[1])
    wide = torch.empty(min(step, len(weight)), weight.shape[1])
    for start in range(0, len(weight), step):
        rows = weight[start : start + step]
        yield slice(start, start + step), wide[: len(rows)].copy_(rows)


def _half_forwards(weight: Tensor, inputs: Tensor) -> Tensor:
    return torch.cat([inputs @ rows.T for _, rows in _widened(weight, len(inputs))], 1)


def _half_backwards(weight: Tensor, gradients: Tensor) -> Tensor:
    total = gradients.new_zeros(len(gradients), weight.shape[1])
    for place, rows in _widened(weight, len(gradients)):
        total.addmm_(gradients[:, place], rows)
    return total


def _forward(layer: nn.Linear, forwards: Function, backwards: Function, inputs: Tensor) -> Tensor:
    outputs = _Frozen.apply(inputs, forwards, backwards)
    # What a custom function returns may not be changed in place if it is a view, and some families do that.
    return outputs.clone() if layer.bias is None else outputs + layer.bias.to(outputs.dtype)


def onednn_is_faster() -> bool:
    """With AVX-512, which torch's usual library leaves unused on AMD. With AVX2 it is the slower one."""
    return torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"


@contextlib.contextmanager
def frozen_linear_layers(lm: nn.Module) -> Iterator[None]:
    """A CPU with no bfloat16 arithmetic takes a hundred times as long over torch's own backward pass in it."""
    layers = [
        layer
        for layer in lm.modules()
        if type(layer) is nn.Linear and layer.weight.is_cpu and not layer.weight.requires_grad
    ]
    copies = 2 * sum(layer.weight.nbytes for layer in layers)
    packs = onednn_is_faster() and 2 * copies < hardware.free_memory(torch.device("cpu"))
    changed = []
    try:
        for layer in layers:
            weight = layer.weight.detach()
            if weight.dtype == torch.float32 and packs:
                pair = compat.onednn_linear(weight, None), compat.onednn_linear(weight.T.contiguous(), None)
            elif weight.dtype != torch.float32 and not compat.has_native_bfloat16():
                pair = functools.partial(_half_forwards, weight), functools.partial(_half_backwards, weight)
            else:
                continue
            vars(layer)["forward"] = functools.partial(_forward, layer, *pair)
            changed.append(layer)
        yield
    finally:
        for layer in changed:
            del vars(layer)["forward"]
