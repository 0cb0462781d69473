"""Encoders and projectors as llama.cpp's mmproj file: SigLIP as its `mlp`, SmolVLM as `idefics3`, Whisper as `glma`."""

from collections.abc import Iterable, Mapping
from pathlib import Path

import gguf
import torch
from torch import Tensor, nn

from multi_token.llama_cpp.conversion import Stored, finish_file
from multi_token.modalities.image import Picture
from multi_token.modalities.native import NativeImage
from multi_token.modalities.whisper import Whisper
from multi_token.model import MultimodalLM
from multi_token.projectors import Projector

_ATTENTION = {f"attn_{name}": f"self_attn.{name}_proj" for name in ("q", "k", "v", "out")}
_SIGLIP_LAYER = {**_ATTENTION, "ln1": "layer_norm1", "ln2": "layer_norm2", "ffn_up": "mlp.fc1", "ffn_down": "mlp.fc2"}
_WHISPER_LAYER = {
    **_ATTENTION,
    **{"ln1": "self_attn_layer_norm", "ln2": "final_layer_norm", "ffn_up": "fc1", "ffn_down": "fc2"},
}


def write_mmproj(model: MultimodalLM, file: Path, bits: int) -> None:
    writer = gguf.GGUFWriter(file, "clip")
    weights: dict[str, Tensor] = {}
    writer.add_type(gguf.GGUFType.MMPROJ)
    for name, modality in model.processor.modalities.items():
        projector = model.named_projectors()[name]
        if isinstance(modality, Picture | NativeImage):
            weights |= _add_vision(writer, modality, projector)
        elif isinstance(modality, Whisper):
            weights |= _add_speech(writer, modality, projector)
    finish_file(
        writer, {name: Stored.of(weight.cpu(), _bits_for(name, weight, bits)) for name, weight in weights.items()}, bits
    )


def _bits_for(name: str, weight: Tensor, bits: int) -> int:
    if "conv1d" in name and name.endswith("weight"):  # llama.cpp's convolution over time takes only this.
        return 16
    is_product = weight.ndim == 2 and name.endswith("weight") and "position_embd" not in name
    return bits if is_product else 32


def _named(modules: Mapping[str, nn.Module]) -> dict[str, Tensor]:
    return {f"{name}.{key}": weight for name, module in modules.items() for key, weight in module.named_parameters()}


def _layers(prefix: str, layers: Iterable[nn.Module], names: Mapping[str, str]) -> dict[str, Tensor]:
    return _named(
        {
            f"{prefix}.blk.{index}.{theirs}": layer.get_submodule(ours)
            for index, layer in enumerate(layers)
            for theirs, ours in names.items()
        }
    )


def _mlp(projector: Projector, first: str, second: str) -> dict[str, Tensor]:
    """llama.cpp insists on biases."""
    weights: dict[str, Tensor] = {}
    for name, path in ((first, "mlps.0.0"), (second, "mlps.0.2")):
        layer = dict(projector.get_submodule(path).named_parameters())
        weights |= {
            f"{name}.weight": layer["weight"],
            f"{name}.bias": layer.get("bias", torch.zeros(len(layer["weight"]))),
        }
    return weights


def _bare_norm(name: str, size: int) -> dict[str, Tensor]:
    return {f"{name}.weight": torch.ones(size), f"{name}.bias": torch.zeros(size)}


def _add_vision(writer: gguf.GGUFWriter, modality: Picture | NativeImage, projector: Projector) -> dict[str, Tensor]:
    whole = modality.encoder.model if isinstance(modality, NativeImage) else None
    tower = getattr(whole or modality.encoder, "vision_model", modality.encoder)
    config, embeddings = tower.config, tower.embeddings
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_vision_projector_type("idefics3" if modality.tiles_itself else "mlp")
    writer.add_vision_image_size(config.image_size)
    writer.add_vision_patch_size(config.patch_size)
    writer.add_vision_embedding_length(config.hidden_size)
    writer.add_vision_feed_forward_length(config.intermediate_size)
    writer.add_vision_block_count(config.num_hidden_layers)  # As `mlp` it runs all but the last, which is our layer -2.
    writer.add_vision_head_count(config.num_attention_heads)
    writer.add_vision_attention_layernorm_eps(config.layer_norm_eps)
    writer.add_vision_image_mean(list(map(float, modality.image_processor.image_mean)))
    writer.add_vision_image_std(list(map(float, modality.image_processor.image_std)))
    writer.add_vision_use_gelu(True)
    weights = _named({"v.patch_embd": embeddings.patch_embedding, "v.position_embd": embeddings.position_embedding})
    weights |= _layers("v", tower.encoder.layers, _SIGLIP_LAYER)
    if modality.tiles_itself:
        writer.add_vision_projector_scale_factor(whole.config.scale_factor if whole else modality.settings.factor)
        writer.add_vision_preproc_image_size(modality.tiled_edge)
        connector = whole.connector.modality_projection.proj if whole else projector.get_submodule("mlps.0.0")
        weights |= _named({"v.post_ln": tower.post_layernorm, "mm.model.fc": connector})
    else:
        weights |= _mlp(projector, "mm.0", "mm.2")
        weights |= _bare_norm("v.post_ln", config.hidden_size) if modality.settings.normalize_features else {}
    writer.add_vision_projection_dim(len(weights["mm.model.fc.weight" if modality.tiles_itself else "mm.2.weight"]))
    return weights


def _add_speech(writer: gguf.GGUFWriter, modality: Whisper, projector: Projector) -> dict[str, Tensor]:
    encoder = modality.encoder
    markers = projector.get_parameter("markers")
    config = encoder.config
    writer.add_clip_has_audio_encoder(True)
    writer.add_clip_audio_projector_type("glma")
    writer.add_audio_projection_dim(markers.shape[1])
    writer.add_audio_embedding_length(config.d_model)
    writer.add_audio_feed_forward_length(config.encoder_ffn_dim)
    writer.add_audio_block_count(config.encoder_layers)
    writer.add_audio_head_count(config.encoder_attention_heads)
    writer.add_audio_attention_layernorm_eps(encoder.layer_norm.eps)
    writer.add_audio_num_mel_bins(config.num_mel_bins)
    writer.add_audio_stack_factor(modality.settings.factor)
    weights = _named({"a.position_embd": encoder.embed_positions, "a.post_ln": encoder.layer_norm})
    for number, convolution in enumerate((encoder.conv1, encoder.conv2), start=1):
        weights |= {
            f"a.conv1d.{number}.weight": convolution.weight,
            f"a.conv1d.{number}.bias": convolution.bias[:, None],
        }
    weights |= _layers("a", encoder.layers, _WHISPER_LAYER) | _bare_norm("mm.a.norm_pre", config.d_model)
    return weights | _mlp(projector, "mm.a.mlp.1", "mm.a.mlp.2") | {"v.boi": markers[0], "v.eoi": markers[1]}
