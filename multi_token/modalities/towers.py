"""What the modalities around a transformers encoder share: finding the tower inside a model, and running it."""

import copy
import inspect
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Self

import torch
import transformers
from torch import Tensor, nn
from transformers import MODEL_MAPPING, AutoConfig, AutoModel, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput
from transformers.utils import ModelOutput

from multi_token.errors import MultiTokenError
from multi_token.modalities import pretrained
from multi_token.modalities.base import Decoded, Modality

MEDIA_INPUTS = {"pixel_values", "pixel_values_videos", "flattened_patches", "input_values", "input_features"}


class _Codec(nn.Module):
    """What a neural codec computes before it rounds to codes."""

    def __init__(self, codec: PreTrainedModel) -> None:
        super().__init__()
        self.config, self.encoder = codec.config, codec.encoder

    def forward(self, input_values: Tensor, **_: object) -> BaseModelOutput:
        output = self.encoder(input_values)
        latents = getattr(output, "latents", output)  # (clips, features, frames)
        return BaseModelOutput(last_hidden_state=latents.mT, hidden_states=(latents.mT,))


class _Unmasked(nn.Module):
    """A masked autoencoder hides most patches, and sorts the rest by a noise."""

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.config, self.model = model.config, model
        model.config.mask_ratio = 0.0

    def forward(self, pixel_values: Tensor, **options: object) -> BaseModelOutput:
        count = pixel_values.shape[-2] * pixel_values.shape[-1] // self.config.patch_size**2
        order = torch.arange(float(count), device=pixel_values.device).expand(len(pixel_values), -1)
        return self.model(pixel_values, noise=order, **options)


class _WithoutPredictor(nn.Module):
    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.config, self.model = model.config, model
        model.predictor = None

    def forward(self, pixel_values_videos: Tensor, **options: object) -> BaseModelOutput:
        return self.model(pixel_values_videos, skip_predictor=True, **options)


class _FramesFirst(nn.Module):
    """TimeSformer lists all frames of one patch before the next patch."""

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.config, self.model = model.config, model

    def forward(self, pixel_values: Tensor, output_hidden_states: bool = False) -> BaseModelOutput:
        output = self.model(pixel_values, output_hidden_states=output_hidden_states)
        states = [
            layer[:, 1:].unflatten(1, (-1, pixel_values.shape[1])).transpose(1, 2).flatten(1, 2)
            for layer in (*(output.hidden_states or ()), output.last_hidden_state)
        ]
        return BaseModelOutput(last_hidden_state=states[-1], hidden_states=tuple(states[:-1]))


# The families whose `forward` does not give their features as others' does.
_EXCEPTIONS: dict[str, type[nn.Module]] = {
    **dict.fromkeys(("encodec", "mimi", "dac"), _Codec),
    "vit_mae": _Unmasked,
    "vjepa2": _WithoutPredictor,
    "timesformer": _FramesFirst,
}


def parameters_of(module: nn.Module) -> Collection[str]:
    return inspect.signature(module.forward).parameters.keys()


def loader_for(config: PreTrainedConfig) -> AutoModel:
    """The class that it was saved from, if that has no head, as a T5 encoder saved alone; or else the bare model."""
    name = (config.architectures or [""])[0]
    saved_from = getattr(transformers, name, None)
    is_bare = name.endswith("Model") and "Head" not in name
    return saved_from if saved_from and (is_bare or type(config) not in MODEL_MAPPING) else AutoModel


def find_tower(model: PreTrainedModel, inputs: Iterable[str], path: str | None) -> str:
    """The path of the outermost part that takes these inputs, and needs nothing of another kind."""
    if path is not None:
        if path not in dict(model.named_modules()):
            raise MultiTokenError(
                f"tower: the model has no part {path}, only: {', '.join(dict(model.named_children()))}."
            )
        return path
    wanted = set(inputs) & MEDIA_INPUTS or {"input_ids"}
    foreign = {"decoder_input_ids", *(MEDIA_INPUTS if wanted == {"input_ids"} else {"input_ids"})}
    waiting: deque[tuple[str, nn.Module]] = deque([("", model)])
    while waiting:
        name, part = waiting.popleft()
        takes = set(parameters_of(part))
        if hasattr(part, "config") and takes & wanted and not takes & foreign:
            return name
        waiting += [(f"{name}.{child}".lstrip("."), module) for child, module in part.named_children()]
    raise ValueError(f"no part of it takes only {' or '.join(sorted(wanted))}")


def callable_tower(tower: PreTrainedModel) -> PreTrainedModel:
    """Its output has a `last_hidden_state`."""
    wrapper = _EXCEPTIONS.get(getattr(getattr(tower, "config", None), "model_type", ""))
    return wrapper(tower) if wrapper else tower


def encoder_config(values: Mapping[str, object]) -> PreTrainedConfig:
    """That of the encoder which a modality's settings name."""
    revision = str(values["revision"]) if values["revision"] else None
    return pretrained.load_part(AutoConfig, str(values["encoder"]), revision, what="an encoder's configuration")


class EncoderModality(Modality[Decoded]):
    def load_part(self, loader: pretrained.Loader[pretrained.Part], what: str) -> pretrained.Part:
        return pretrained.load_part(loader, str(self.settings.encoder), self.settings.revision, what=what)

    def load_encoder(self, loader: pretrained.Loader, *parts: str) -> PreTrainedModel:
        """The frozen float32 model, or the first of these `parts` that it has."""
        return self.load_chosen(loader, lambda model: next((name for name in parts if hasattr(model, name)), ""))

    def load_tower(self, inputs: Iterable[str]) -> PreTrainedModel:
        """The frozen float32 part of the model that takes inputs of these names."""
        loader = loader_for(encoder_config(self.settings.model_dump()))
        tower = self.load_chosen(loader, lambda model: find_tower(model, inputs, self.settings.tower))
        return callable_tower(tower).eval()

    def load_chosen(
        self, loader: pretrained.Loader, choose: Callable[[PreTrainedModel], str], **options: object
    ) -> PreTrainedModel:
        """The frozen float32 part of the model whose dotted path `choose` gives."""
        source = str(self.settings.encoder)
        what = f"an encoder for {self.settings.builder}"
        model, report = pretrained.load_part(
            loader, source, self.settings.revision, what=what, output_loading_info=True, **options
        )
        path = choose(model)
        missing = [key for key in report["missing_keys"] if key.startswith(f"{path}." if path else "")]
        pretrained.refuse_missing(
            [key for key in missing if "pooler." not in key and "masked_spec_embed" not in key], source, what
        )
        self.has_trained_pooler = not any("pooler." in key for key in missing)
        for name, weight in model.named_parameters():
            if name in missing:  # Never used, but left random they would make each load look like another encoder.
                weight.data.zero_()
        return model.get_submodule(path).to(self.device, torch.float32).eval().requires_grad_(False)

    def try_twice(self, encode: Callable[[], list[Tensor]]) -> Tensor:
        """The features of a trial item. An encoder that draws at random could never be cached or served."""
        (first,), (second,) = encode(), encode()
        if first.shape != second.shape or not torch.allclose(first, second, rtol=1e-3, atol=1e-5, equal_nan=True):
            raise MultiTokenError(
                f"{self.settings.encoder} gives other features each time that it runs. Choose another encoder."
            )
        return first

    def run(self, encoder: PreTrainedModel, **inputs: Tensor) -> tuple[Tensor, ModelOutput]:
        """The chosen layer's states, and the encoder's whole output."""
        layer = self.settings.layer
        takes = parameters_of(encoder)
        dtype = next(encoder.parameters()).dtype
        inputs = {  # A processor may give more than its model takes.
            name: value.to(self.device, dtype if value.is_floating_point() else value.dtype)
            for name, value in inputs.items()
            if name in takes
        }
        output = encoder(**inputs, output_hidden_states=layer != -1)
        if layer == -1:
            return output.last_hidden_state, output
        depth = len(output.hidden_states)
        if not -depth <= layer < depth:
            raise MultiTokenError(f"{self.settings.encoder} has layers 0 to {depth - 1}, so layer {layer} is not one.")
        return output.hidden_states[layer], output

    def refuse_settings(self, reason: str, **fixed: object) -> None:
        for field, value in fixed.items():
            if getattr(self.settings, field) != value:
                raise MultiTokenError(f"{self.settings.name}: remove the setting {field}, since {reason}.")

    def move_to(self, device: torch.device) -> None:
        for module in self.networks().values():
            module.to(device)
        self.device = device

    def without_weights(self) -> Self:
        if self.transcribes or not self.counts_rows or not self.is_built_in():  # A plugin may use it anywhere.
            return self
        light = copy.copy(self)
        for name in self.networks():
            delattr(light, name)
        return light
