"""Swaps faster and smaller layers for a CPU into a stock model."""

import inspect
from collections.abc import Callable, Iterator
from typing import NoReturn, TypeAlias, TypeGuard

import numpy as np
import torch
from peft.tuners import lora
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn
from transformers import PreTrainedModel

from multi_token.errors import MultiTokenError
from multi_token.loading import hardware, products
from multi_token.loading.linear_kernels import LinearKernel, Matrix, Update

Function = Callable[[Tensor], Tensor]
Linear: TypeAlias = nn.Linear | lora.Linear


class Kernel(nn.Module):
    """Stands where a stock layer stood. It has no hooks, and so skips the cost of looking for them."""

    def __init__(self, function: Function) -> None:
        super().__init__()
        self.function = function

    def __call__(self, inputs: Tensor) -> Tensor:
        return self.function(inputs)

    def state_dict(self, *_: object, **__: object) -> NoReturn:
        raise MultiTokenError(
            "This language model's weights are packed for speed, and cannot be read back. "
            "Use model.save_pretrained, or load it in 32 bits."
        )


class PackedExperts(nn.Module):
    def __init__(self, stock: nn.Module, bits: int) -> None:
        super().__init__()
        self.activation = stock.get_submodule("act_fn")
        self.products = [
            [LinearKernel(Matrix(weight.detach()), None, bits) for weight in pair]
            for pair in zip(stock.get_parameter("gate_up_proj"), stock.get_parameter("down_proj"), strict=True)
        ]

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        outputs = torch.zeros_like(hidden_states)
        for expert in top_k_index.unique().tolist():
            tokens, ranks = torch.where(top_k_index == expert)
            gate_up, down = self.products[expert]
            gate, up = gate_up(hidden_states[tokens]).chunk(2, dim=-1)
            outputs.index_add_(0, tokens, down(self.activation(gate) * up) * top_k_weights[tokens, ranks, None])
        return outputs


class _PublishedEmbedding(nn.Module):
    """Keeps the table as it was published, mapped from its file, and widens the rows that are asked for."""

    def __init__(self, stock: nn.Embedding) -> None:
        super().__init__()
        self.weight = stock.weight.detach()
        self.num_embeddings = stock.num_embeddings
        self.kind = nn.Parameter(torch.zeros(1), requires_grad=False)  # A model's dtype is its first parameter's.

    def forward(self, ids: Tensor) -> Tensor:
        return self.weight[ids].float()


def is_linear(layer: nn.Module) -> TypeGuard[Linear]:
    """A stock linear layer, alone or under LoRA or DoRA."""
    if type(layer) is lora.Linear:
        adapted: lora.Linear = layer
        is_dora = list(adapted.use_dora.values()) == [True]
        plain = (is_dora or not adapted.lora_variant) and not any(adapted.lora_bias.values())
        return plain and type(adapted.base_layer) is nn.Linear
    return type(layer) is nn.Linear


def matrix_of(layer: Linear) -> Matrix:
    if not isinstance(layer, lora.Linear) or layer.disable_adapters or layer.merged:
        return Matrix(layer.weight.detach())
    names = [name for name in layer.active_adapters if name in layer.lora_A]
    updates = [
        Update(
            layer.lora_B[name].weight.detach().float(), layer.lora_A[name].weight.detach().float(), layer.scaling[name]
        )
        for name in names
    ]
    lengths = [layer.lora_magnitude_vector[name].weight.detach().float() for name in names if layer.use_dora[name]]
    return Matrix(layer.weight.detach(), updates, *lengths)


def _linears(parent: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    for name, child in parent.named_children():
        if is_linear(child):
            yield parent, name
        elif not isinstance(child, BaseTunerLayer):  # peft reads the weights of the layers inside its own.
            yield from _linears(child)


def _swap_linear(parent: nn.Module, name: str, bits: int, *, release: bool, in_place: bool = False) -> None:
    matrix, bias = matrix_of(layer := getattr(parent, name)), layer.bias
    kernel = LinearKernel(matrix, None if bias is None else bias.detach().float(), bits, in_place=in_place)
    if not in_place:
        kernel.check(matrix, bits)
    setattr(parent, name, Kernel(kernel))
    if release and kernel.weight.data_ptr() != matrix.weight.data_ptr():
        hardware.release(matrix.weight)


def _swap_linears(lm: nn.Module, bits: int) -> None:
    """Each stock layer is freed once it is replaced."""
    release = _owns_its_weights(lm)
    for parent, name in list(_linears(lm)):
        _swap_linear(parent, name, bits, release=release)


def _swap_experts(lm: nn.Module, bits: int) -> None:
    for name in [name for name, module in lm.named_modules() if hardware.is_plain_experts(module)]:
        stock = lm.get_submodule(name)
        lm.set_submodule(name, PackedExperts(stock, bits))
        for weight in stock.parameters() if bits <= 8 else ():  # Or else they may be read where they are.
            hardware.release(weight)


class RmsNorm:
    """One operation in place of a dozen. For a few tokens their number is the cost."""

    def __init__(self, weight: Tensor, epsilon: float) -> None:
        self.weight, self.epsilon = weight.numpy(force=True), epsilon

    def __call__(self, inputs: Tensor) -> Tensor:
        return torch.from_numpy(self.of(np.ascontiguousarray(inputs.numpy(force=True))))

    def of(self, inputs: np.ndarray) -> np.ndarray:
        outputs, rows = np.empty_like(inputs), (-1, len(self.weight))
        products.rms_norm(inputs.reshape(rows), self.weight, self.epsilon, outputs.reshape(rows))
        return outputs


def _swap_norms(lm: nn.Module) -> None:
    """Replaces each norm that proves to be a plain RMS norm."""
    for parent in list(lm.modules()):
        for name, norm in list(parent.named_children()):
            weight = getattr(norm, "weight", None)
            epsilon = getattr(norm, "variance_epsilon", None)
            if type(norm).__name__.endswith("RMSNorm") and weight is not None and epsilon is not None:
                takes_one_input = len(inspect.signature(norm.forward).parameters) == 1
                fused = RmsNorm(weight, epsilon)
                probe = torch.linspace(-1, 2, len(weight))[None, None]
                if takes_one_input and torch.allclose(norm(probe), fused(probe), atol=1e-6):
                    setattr(parent, name, Kernel(fused))


@torch.no_grad()
def compact(lm: PreTrainedModel, bits: int) -> PreTrainedModel:
    """Takes in any adapter, and keeps the linear layers' weights in so many bits and nearly all else in 32.

    It takes one layer at a time. The model that was given is used up.
    """
    stock = lm.get_base_model() if hasattr(lm, "get_base_model") else lm
    if is_linear(getattr(stock, "lm_head", stock)):  # Its rounding would go straight into the logits.
        _swap_linear(stock, "lm_head", 8 if bits == 4 else max(bits, 16), release=_owns_its_weights(stock))
    _keep_embeddings_as_published(stock)
    if stock is not lm:
        _swap_linears(stock, bits)
        lm.merge_and_unload()  # What is left is not plain LoRA on a linear layer.
    _swap_linears(stock, bits)
    if bits < 32:
        _swap_experts(stock, bits)
    return stock.float()


def _keep_embeddings_as_published(lm: PreTrainedModel) -> None:
    table = lm.get_input_embeddings()
    if type(table) is nn.Embedding and table.weight.dtype != torch.float32 and _owns_its_weights(lm):
        lm.set_input_embeddings(_PublishedEmbedding(table))


def _owns_its_weights(lm: nn.Module) -> bool:
    """Whether no two layers share one."""
    return len(list(lm.parameters())) == len(list(lm.named_parameters(remove_duplicate=False)))


@torch.no_grad()
def accelerate(lm: PreTrainedModel) -> None:
    """Speeds up a view of a float32 model. It goes on reading the model's own weights, also as they learn."""
    _swap_norms(lm)
    for parent, name in list(_linears(lm)):
        layer = getattr(parent, name)
        is_plain = all(weight.dtype == torch.float32 and weight.is_contiguous() for weight in layer.parameters())
        if is_plain and matrix_of(layer).is_read_in_place:
            _swap_linear(parent, name, 32, release=False, in_place=True)
