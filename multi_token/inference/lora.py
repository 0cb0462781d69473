"""Several LoRA adapters on one language model. Each token of a step goes through its own checkpoint's."""

import gc
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper
from torch import Tensor, nn

from multi_token.errors import MultiTokenError
from multi_token.inputs.processor import Processor
from multi_token.loading import hardware, kernels
from multi_token.loading.builder import DescribedModel, ResolvedModel
from multi_token.modalities.base import Modality
from multi_token.model import MultimodalLM
from multi_token.projectors import Projector

Factors = tuple[Tensor, Tensor]  # Up and down.
Places = Tensor | slice


class Routing:
    """Set by the engine before each forward pass."""

    def __init__(self) -> None:
        self.places: dict[str, Places] = {}

    def route(self, checkpoints: Sequence[str]) -> None:
        """With each token's checkpoint, or one for all."""
        places = defaultdict(list)
        for place, name in enumerate(checkpoints):
            places[name].append(place)
        self.places = {
            name: slice(None) if len(places) == 1 else torch.tensor(indices) for name, indices in places.items()
        }


class _Adapted(nn.Module):
    def __init__(self, base: nn.Module, factors: dict[str, Factors], routing: Routing) -> None:
        super().__init__()
        self.base, self.factors, self.routing = base, factors, routing

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = self.base(inputs)
        for name, places in self.routing.places.items():
            if name in self.factors:
                up, down = self.factors[name] = _moved(self.factors[name], outputs.device)
                indices = places.to(outputs.device) if isinstance(places, Tensor) else places
                outputs[:, indices] += (inputs[:, indices].float() @ down.T @ up.T).to(outputs.dtype)
        return outputs


def _moved(factors: Factors, device: torch.device) -> Factors:
    return factors[0].to(device), factors[1].to(device)


def factors_of(model: MultimodalLM, name: str) -> dict[str, Factors]:
    """Its unmerged adapter, by the path of each layer."""
    factors = {}
    for path, layer in model.stock_lm.named_modules():
        if isinstance(layer, BaseTunerLayer | AuxiliaryTrainingWrapper):
            if not kernels.is_linear(layer) or (matrix := kernels.matrix_of(layer)).lengths is not None:
                raise MultiTokenError(f"{name} has more than plain LoRA, so it cannot share a base. Serve it alone.")
            (update,) = matrix.updates
            factors[path] = update.up * update.scale, update.down
    return factors


def attach(lm: nn.Module, adapters: Mapping[str, Mapping[str, Factors]]) -> None:
    """Where there are any, `routing_of` then finds the switch."""
    routing = Routing()
    for path in {path for factors in adapters.values() for path in factors}:
        layer_factors = {name: factors[path] for name, factors in adapters.items() if path in factors}
        lm.set_submodule(path, _Adapted(lm.get_submodule(path), layer_factors, routing))


def routing_of(lm: nn.Module) -> Routing | None:
    return next((module.routing for module in lm.modules() if isinstance(module, _Adapted)), None)


@dataclass(frozen=True)
class SharedBase:
    base: ResolvedModel  # With no adapter.
    adapters: dict[str, dict[str, Factors]]
    modalities: dict[str, tuple[dict[str, Projector], Processor]]


def share_base(checkpoints: Mapping[str, ResolvedModel]) -> SharedBase:
    (first_name, first), *_ = checkpoints.items()
    for name, resolved in checkpoints.items():
        if _base_of(resolved) != _base_of(first):
            raise MultiTokenError(
                f"{first_name} runs on {first.description.weights_source[0]} and {name} on "
                f"{resolved.description.weights_source[0]}. To be served together they need the very same base."
            )
    _share_encoders([resolved.processor for resolved in checkpoints.values()])
    shared = SharedBase(replace(first, description=replace(first.description, adapter=None)), {}, {})
    for name, resolved in checkpoints.items():
        # As it was published the base is only mapped from its files, and it is let go again.
        model = DescribedModel.build(resolved, hardware.as_published(resolved.config.dtype), torch.device("cpu"))
        shared.adapters[name] = factors_of(model, name)
        shared.modalities[name] = (model.named_projectors(), resolved.processor)
        del model
        gc.collect()
    return shared


def _base_of(resolved: ResolvedModel) -> tuple[object, ...]:
    return resolved.description.weights_source, resolved.description.base.config


def _share_encoders(processors: list[Processor]) -> None:
    owners: dict[object, Modality] = {}
    for encoder in (encoder for processor in processors for encoder in processor.encoders.values()):
        modality, settings = encoder.modality, encoder.modality.settings
        if modality.is_built_in() and settings.encoder and not encoder.tuning:
            kind = type(modality), settings.encoder, settings.revision, settings.tower, *modality.networks()
            vars(modality).update(owners.setdefault(kind, modality).networks())
