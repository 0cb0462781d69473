"""Swaps faster and smaller layers for a CPU into a stock model."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NoReturn, TypeAlias, TypeGuard

import torch
from peft.tuners import lora
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel

from multi_token.errors import MultiTokenError
from multi_token.loading import hardware, linear_kernels
from multi_token.loading.linear_kernels import Matrix, Part

# Layers that read the same input, and so can be one product.
_SIBLINGS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))
_MOST_PACKERS = 4  # Each holds a layer in float32.
Function = Callable[[Tensor], Tensor]
Linear: TypeAlias = nn.Linear | lora.Linear


class _FusedLinear:
    """Computes several layers' outputs when the first is called, and hands the others theirs."""

    def __init__(self, product: Function, sizes: list[int]) -> None:
        self.product, self.sizes = product, sizes
        self.last: tuple[Tensor, tuple[Tensor, ...]] | None = None

    def part(self, index: int, inputs: Tensor) -> Tensor:
        last = self.last  # Read once, as another thread may replace it.
        if index == 0 or last is None or last[0] is not inputs:
            last = inputs, self.product(inputs).split_with_sizes(self.sizes, -1)
        self.last = None if index == len(self.sizes) - 1 else last
        return last[1][index]


class Kernel(nn.Module):
    """Stands where a stock layer stood. It has no hooks, and so skips the cost of looking for them."""

    def __init__(self, function: Function, bits: int = 32, shared: _FusedLinear | None = None) -> None:
        super().__init__()
        self.function, self.bits, self.shared = function, bits, shared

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
            [linear_kernels.make_linear_kernel(Matrix(Part(weight)), None, bits) for weight in pair]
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


def part_of(layer: Linear) -> Part:
    if not isinstance(layer, lora.Linear) or layer.disable_adapters or layer.merged:
        return Part(layer.weight.detach())
    names = [name for name in layer.active_adapters if name in layer.lora_A]
    factors = [(layer.lora_B[name].weight * layer.scaling[name], layer.lora_A[name].weight) for name in names]
    lengths = [layer.lora_magnitude_vector[name].weight.detach().float() for name in names if layer.use_dora[name]]
    return Part(layer.weight.detach(), [(up.detach().float(), down.detach().float()) for up, down in factors], *lengths)


def _groups(linears: dict[str, Linear]) -> list[tuple[str, ...]]:
    groups: list[tuple[str, ...]] = []
    for names in _SIBLINGS:
        kinds = {(linears[name].in_features, linears[name].bias is None) for name in names if name in linears}
        if linears.keys() >= set(names) and len(kinds) == 1:
            groups.append(names)
    return groups + [(name,) for name in linears if not any(name in group for group in groups)]


def _all_groups(parent: nn.Module) -> Iterator[tuple[nn.Module, tuple[str, ...]]]:
    for names in _groups({name: child for name, child in parent.named_children() if is_linear(child)}):
        yield parent, names
    for child in parent.children():
        if not isinstance(child, BaseTunerLayer):  # peft reads the weights of the layers inside its own.
            yield from _all_groups(child)


@torch.no_grad()
def _swap_group(parent: nn.Module, names: tuple[str, ...], bits: int, release: bool) -> None:
    layers = [getattr(parent, name) for name in names]
    bias = None if layers[0].bias is None else torch.cat([layer.bias.detach().float() for layer in layers])
    product = linear_kernels.make_linear_kernel(Matrix(*map(part_of, layers)), bias, bits)
    shared = _FusedLinear(product, [layer.out_features for layer in layers])
    for index, (name, layer) in enumerate(zip(names, layers, strict=True)):
        kernel = (
            Kernel(functools.partial(shared.part, index), bits, shared) if len(names) > 1 else Kernel(product, bits)
        )
        setattr(parent, name, kernel)
        if release:
            hardware.release(layer.weight)


def _swap_linears(lm: nn.Module, bits: int, *, release: bool) -> None:
    """Each stock layer is freed once it is replaced. FBGEMM packs in one thread, which also waits for the disk."""
    groups = list(_all_groups(lm))  # Largest first, so that little is in transit when the most has been packed.
    groups.sort(key=lambda group: -sum(getattr(group[0], name).weight.numel() for name in group[1]))
    with ThreadPoolExecutor(min(torch.get_num_threads() + 1, _MOST_PACKERS), "pack") as threads:
        list(threads.map(lambda group: _swap_group(group[0], group[1], bits, release), groups))


def _swap_experts(lm: nn.Module, bits: int) -> None:
    for name in [name for name, module in lm.named_modules() if hardware.is_plain_experts(module)]:
        stock = lm.get_submodule(name)
        lm.set_submodule(name, PackedExperts(stock, bits))
        for weight in stock.parameters():
            hardware.release(weight)


def _rms_norm(weight: Tensor, epsilon: float) -> Function:
    """Four operations. On a CPU, torch's own `rms_norm` is a dozen, and for a few tokens their number is the cost."""
    scale = weight * len(weight) ** 0.5
    floor = torch.tensor((len(weight) * epsilon) ** 0.5)
    return lambda inputs: (inputs * scale).div_(torch.linalg.vector_norm(inputs, 2, -1, True).hypot_(floor))


def _swap_norms(lm: nn.Module) -> None:
    """Replaces each norm that proves to be a plain RMS norm."""
    for parent in list(lm.modules()):
        for name, norm in list(parent.named_children()):
            weight = getattr(norm, "weight", None)
            epsilon = getattr(norm, "variance_epsilon", None)
            if type(norm).__name__.endswith("RMSNorm") and weight is not None and epsilon is not None:
                fused = _rms_norm(weight, epsilon)
                probe = torch.linspace(-1, 2, len(weight))[None, None]
                if torch.allclose(norm(probe), fused(probe), atol=1e-6):
                    setattr(parent, name, Kernel(fused))


def _gated(gate_up: Function, down: Function, inputs: Tensor) -> Tensor:
    gate, up = gate_up(inputs).chunk(2, -1)
    return down(functional.silu(gate).mul_(up))


def _swap_mlps(lm: PreTrainedModel) -> None:
    """Replaces each MLP of kernels that proves to be the usual gated one, and so saves six calls."""
    for name, mlp in list(lm.named_modules()):
        gate = getattr(mlp, "gate_proj", None)
        down = getattr(mlp, "down_proj", None)
        if isinstance(gate, Kernel) and gate.shared and isinstance(down, Kernel):
            fused = functools.partial(_gated, gate.shared.product, down.function)
            probe = torch.linspace(-1, 2, lm.config.get_text_config().hidden_size)[None, None]
            with contextlib.suppress(RuntimeError, TypeError):
                if torch.equal(mlp(probe), fused(probe)):
                    lm.set_submodule(name, Kernel(fused, down.bits))


@torch.no_grad()
def compact(lm: PreTrainedModel, bits: int) -> PreTrainedModel:
    """Merges any adapter, and keeps the linear layers' weights in so many bits and nearly all else in 32.

    It takes one layer at a time. The model that was given is used up.
    """
    stock = lm.get_base_model() if hasattr(lm, "get_base_model") else lm
    with linear_kernels.fbgemm_engine():
        if is_linear(getattr(stock, "lm_head", stock)):  # Its rounding would go straight into the logits.
            _swap_group(stock, ("lm_head",), 8 if bits == 4 else max(bits, 16), release=_owns_its_weights(stock))
        _keep_embeddings_as_published(stock)
        if stock is not lm:
            _swap_linears(stock, bits, release=_owns_its_weights(stock))
            lm.merge_and_unload()  # What is left is not plain LoRA on a linear layer.
        _swap_linears(stock, bits, release=_owns_its_weights(stock))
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
def accelerate(lm: PreTrainedModel, *, pack_weights: bool) -> None:
    """Speeds up a view of a float32 model. Packing merges any adapter."""
    _swap_norms(lm)
    if pack_weights and torch.backends.mkldnn.is_available():
        with linear_kernels.fbgemm_engine():
            _swap_linears(lm, 32, release=False)
    _swap_mlps(lm)


def rounds_activations(lm: nn.Module) -> bool:
    return any(isinstance(module, Kernel) and module.bits <= 8 for module in lm.modules())
