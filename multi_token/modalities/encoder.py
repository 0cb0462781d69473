"""A modality's encoder, as a module of the model."""

import copy
import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners import lora
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from multi_token import compat
from multi_token.errors import MultiTokenError
from multi_token.modalities.base import Modality

Tuning = Literal["lora", "full"]
_RANK, _ALPHA = 16, 32  # Part of the checkpoint format.
_ITEMS_A_CHECKPOINT = 2


@dataclass(frozen=True)
class TunedWeights:
    """What an encoder has learned: its adapter, or all of its state."""

    tuning: Tuning
    weights: Mapping[str, Tensor]


class Encoder(compat.FollowsDevice):
    """Its weights are in the module tree only while it learns, so no training engine shards or casts a frozen one."""

    def __init__(self, modality: Modality) -> None:
        super().__init__()
        self.modality, self.device = modality, modality.device
        self.tuning: Tuning | None = None  # How it has learned, or does.
        self.networks = nn.ModuleDict()
        self.saves_memory = False
        self.half_dtype: torch.dtype | None = None  # What it computes in, off a CPU.
        self._counter: list[Encoder] = []  # A list keeps it out of the tree.
        self._holder: list[Encoder] = []

    @property
    def learns(self) -> bool:
        return bool(self.holder.networks)

    @property
    def holder(self) -> "Encoder":
        """The one that holds its weights, which is itself unless modalities share an encoder."""
        return self._holder[0] if self._holder else self

    def share(self, holder: "Encoder") -> None:
        self._holder = [holder]

    @property
    def dtype(self) -> torch.dtype:
        """Of its arithmetic, and of its features while it is frozen. A plugin's code may expect float32."""
        is_pretrained = self.modality.is_built_in() and self.modality.settings.encoder is not None
        return self.half_dtype if self.half_dtype and is_pretrained and self.device.type != "cpu" else torch.float32

    @property
    def counter(self) -> "Encoder":
        """One that may be run outside `forward`, to tell the length of an item."""
        return self._counter[0] if self._counter else self

    def all_networks(self) -> nn.ModuleDict:
        return nn.ModuleDict(self.modality.networks())

    @functools.cached_property
    def checksum(self) -> str:
        """Of its weights as they are first asked for, wherever and in however many files they were stored."""
        return self.present_checksum()

    def present_checksum(self) -> str:
        bits = (weight.detach().float().view(torch.int32).sum() for weight in self.all_networks().parameters())
        return f"{sum(map(int, bits)) % 2**64:016x}"

    def move_to(self, device: torch.device) -> None:
        self.modality.move_to(device)
        if self.learns:  # Its modules move with the tree, so its inputs must follow.
            self.modality.device = device
        self.device = device

    def check_can_learn(self) -> None:
        name = self.modality.settings.name
        if holder := self.modality.encoder_of:
            raise MultiTokenError(f"{name} shares the encoder of {holder}. Give train_encoder to {holder}.")
        if not list(self.all_networks().parameters()):
            raise MultiTokenError(
                f"The modality {name} has no encoder with weights to train. Remove its train_encoder."
            )
        if self.modality.transcribes:
            raise MultiTokenError(f"The encoder of {name} also writes transcripts, which training it would spoil.")

    def set_learning(self, tuning: Tuning | None) -> None:
        """With None it is frozen, and keeps what it has learned."""
        if tuning:
            self.check_can_learn()
            self._tune(tuning)
        frozen_twin = bool(tuning) and not self.modality.counts_rows
        self._counter = [Encoder(copy.deepcopy(self.modality))] if frozen_twin else []
        self.networks = self.all_networks() if tuning else nn.ModuleDict()
        for name, weight in self.all_networks().named_parameters() if self.tuning else ():
            weight.requires_grad = bool(tuning) and self.stores(name)

    def stores(self, name: str) -> bool:
        """Whether a checkpoint holds the weight of this name."""
        return self.tuning == "full" or (self.tuning == "lora" and "lora_" in name)

    def stored_state(self) -> dict[str, Tensor]:
        return {name: value for name, value in self.all_networks().state_dict().items() if self.stores(name)}

    def load(self, tuned: TunedWeights) -> None:
        self._tune(tuned.tuning)
        shapes = [
            {name: value.shape for name, value in state.items()} for state in (self.stored_state(), tuned.weights)
        ]
        if differing := sorted(shapes[0].items() ^ shapes[1].items()):
            raise MultiTokenError(
                f"What the encoder of {self.modality.settings.name} learned is incomplete, or is for another encoder: "
                f"see {differing[0][0]}."
            )
        self.all_networks().load_state_dict(tuned.weights, strict=False)

    def merge_adapter(self) -> None:
        if self.tuning == "lora":
            self._tune("full")

    def _tune(self, tuning: Tuning) -> None:
        if tuning == "lora" and self.tuning == "full":
            raise MultiTokenError(f"The encoder of {self.modality.settings.name} learns in full, and takes no LoRA.")
        if tuning != self.tuning:
            networks = self.all_networks()
            (_add_lora if tuning == "lora" else _merge_lora)(networks)
            vars(self.modality).update(networks.requires_grad_(False).items())  # A bare layer has been replaced.
        self.tuning = tuning

    def forward(self, inputs: list[object]) -> list[tuple[Tensor, str | None]]:
        """For each decoded item its (rows, feature_size), on the CPU if they are frozen, and its note."""
        modality = self.modality
        if self.learns:  # A pretrained encoder keeps its dropout off and its running statistics.
            self.networks.train(self.training and torch.is_grad_enabled() and modality.learns_from_scratch)
        is_half = self.dtype != torch.float32
        with torch.autocast(modality.device.type, self.dtype if is_half else None, enabled=is_half):
            if self.learns and torch.is_grad_enabled():
                return list(zip(self._encode_with_gradients(inputs), map(modality.note, inputs), strict=True))
            # Some encoders draw random numbers even when frozen, and a cache hit must not change a run.
            with torch.no_grad(), torch.random.fork_rng(devices=[]):
                outputs = modality.encode(inputs)
                notes = modality.transcribe(inputs) if modality.transcribes else map(modality.note, inputs)
        return [
            (_as_rows(output).detach().to("cpu", self.dtype, copy=True), note)
            for output, note in zip(outputs, notes, strict=True)
        ]

    def _encode_with_gradients(self, inputs: list[object]) -> list[Tensor]:
        if self.saves_memory:
            parts = (
                inputs[first : first + _ITEMS_A_CHECKPOINT] for first in range(0, len(inputs), _ITEMS_A_CHECKPOINT)
            )
            outputs = [
                output for part in parts for output in checkpoint(self.modality.encode, part, use_reentrant=False)
            ]
        else:
            outputs = self.modality.encode(inputs)
        features = [_as_rows(output) for output in outputs]
        if not features[0].requires_grad and any(weight.requires_grad for weight in self.holder.parameters()):
            raise MultiTokenError(
                f"The encoder of {self.modality.settings.name} cannot learn, because its encode gives no gradients. "
                "Take no_grad, detach and NumPy out of it."
            )
        return features

    def extra_repr(self) -> str:
        return self.modality.settings.encoder or self.modality.settings.builder


def _as_rows(output: object) -> Tensor:
    return torch.atleast_2d(torch.as_tensor(output)).float().contiguous()


def _add_lora(networks: nn.Module) -> None:
    """On every linear layer that is called, which MultiheadAttention's is not. With none, on plain convolutions."""
    layers = dict(networks.named_modules())
    targets = [name for name, layer in layers.items() if type(layer) is nn.Linear] or [
        name
        for name, layer in layers.items()
        if isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Conv3d) and layer.groups == 1
    ]
    if not targets:
        raise MultiTokenError("This encoder has no layer that LoRA can adapt. Use --train_encoder full.")
    config = LoraConfig(r=_RANK, lora_alpha=_ALPHA, target_modules="|".join(map(re.escape, targets)))
    inject_adapter_in_model(config, networks).eval()


def _merge_lora(networks: nn.Module) -> None:
    for name, layer in list(networks.named_modules()):
        if isinstance(layer, lora.LoraLayer):
            layer.merge()
            networks.set_submodule(name, layer.get_base_layer())
