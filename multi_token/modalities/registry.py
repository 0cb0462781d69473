"""Builder names, and the modality that each makes."""

from collections.abc import Callable, Collection, Mapping, Sequence
from importlib import import_module
from typing import TypeVar

import torch

from multi_token.errors import MultiTokenError, summary
from multi_token.modalities import pretrained
from multi_token.modalities.base import Modality
from multi_token.modalities.towers import EncoderModality, encoder_config
from multi_token.plugins import Registry
from multi_token.projectors import PROJECTORS
from multi_token.settings.modalities import ModalitySpec

ModalityClass = TypeVar("ModalityClass", bound=type[Modality])
_CLIP = "openai/clip-vit-large-patch14-336"
_SOUND = {"placeholder": "<sound>", "data_key": "sounds"}
_GTE = {"encoder": "thenlper/gte-large"}
# Builder -> (module and class, preset). A module is imported when its builder is used.
_BUILT_IN: dict[str, tuple[str, Mapping[str, object]]] = {
    "speech": ("audio:Audio", {"encoder": "openai/whisper-small"}),
    "sound": ("audio:Audio", {"encoder": "openai/whisper-small", **_SOUND}),
    "image": ("image:Picture", {"encoder": "google/siglip-base-patch16-224"}),
    "video": ("video:Video", {"encoder": "google/siglip-base-patch16-224"}),
    "document": ("document:Document", {"encoder": "sentence-transformers/all-MiniLM-L6-v2"}),
    "vector": ("vector:Vector", {}),
    "signal": ("signal:Signal", {}),
    "audio_whisper": ("whisper:Whisper", {"encoder": "openai/whisper-small"}),
    "audio_clap": ("audio:Clap", {"encoder": "laion/clap-htsat-fused", **_SOUND}),
    "vision_clip": ("image:Picture", {"encoder": _CLIP, "layer": -2, "pooling": "none", "tokens": None}),
    "vision_clip_pool": ("image:Picture", {"encoder": _CLIP, "pooling": "cls", "projector": "expand", "tokens": 10}),
    "video_xclip": ("video:XClip", {"encoder": "microsoft/xclip-base-patch32"}),
    "document_gte": ("document:Document", _GTE),
    "document_gte_x16": ("document:Document", {**_GTE, "tokens": 32}),
    "imagebind": ("imagebind:ImageBind", {}),
    # For native models, whose importer gives every setting.
    "native:image": ("native:NativeImage", {}),
    "native:video": ("native:NativeVideo", {}),
    "native:audio": ("native:NativeAudio", {}),
    "spliced:image": ("native:SplicedImage", {}),
    "spliced:audio": ("native:SplicedAudio", {}),
    # For checkpoints of sshh12/multi_token, whose importer gives every setting.
    "original:clip": ("original:OpaquePicture", {}),
    "original:imagebind": ("original:OpaqueImageBind", {}),
    "original:whisper": ("original:WhisperSummary", {}),
    "original:clap": ("original:FusedClap", {}),
    "original:xclip": ("original:ConsecutiveXClip", {}),
    "original:gte": ("original:CutDocument", {}),
}
_PLUGINS = Registry[type[Modality]]("modality builder", "modalities", reserved=_BUILT_IN)
Values = Mapping[str, object]
_USUAL_FACTOR = {"stack": 8, "pixel_shuffle": 2, "temporal": 2}
_USUAL_TOKENS = {"expand": 4, "resampler": 16}
_USUAL_POOLED_TOKENS = 16


def register_modality(name: str) -> Callable[[ModalityClass], ModalityClass]:
    """A class decorator that makes a `Modality` available as a builder.

    Args:
        name: The builder's name, for `modalities` and `--modality_builder`. Checkpoints record it.

    Example:
        @multi_token.register_modality("colours")
        class Colours(multi_token.Modality): ...
    """

    def register(modality: ModalityClass) -> ModalityClass:
        _PLUGINS.add(name, modality, module=modality.__module__)
        return modality

    return register


def _find(builder: str) -> tuple[type[Modality], Mapping[str, object]]:
    if builder in _BUILT_IN:
        place, preset = _BUILT_IN[builder]
        module, name = place.split(":")
        return getattr(import_module(f"multi_token.modalities.{module}"), name), preset
    return _PLUGINS[builder], {}


def builder_class(builder: str) -> type[Modality]:
    return _find(builder)[0]


def builder_for(encoder: str) -> str:
    """The builder that takes this encoder, going by its configuration and by what it has to prepare its inputs."""
    source, revision = pretrained.locate(encoder, None, role="encoder")
    config = encoder_config({"encoder": source, "revision": revision})
    if hasattr(config, "num_frames") or hasattr(config, "frames_per_clip") or config.model_type == "xclip":
        return "video"
    file = pretrained.find_file(source, "preprocessor_config.json", revision)
    file = file or pretrained.find_file(source, "processor_config.json", revision)
    if file and "sampling_rate" in file.read_text(encoding="utf-8"):
        return "sound" if config.model_type in ("clap", "audio-spectrogram-transformer") else "speech"
    return "image" if file or config.model_type == "timm_wrapper" else "document"


def _settle(spec: ModalitySpec) -> tuple[type[Modality], Mapping[str, object], dict[str, object]]:
    """The class for this encoder, the builder's preset, and where the encoder is."""
    modality, preset = _find(spec.builder)
    asked = {**modality.defaults, **preset, **spec.given()}
    source = {"encoder": asked.get("encoder"), "revision": asked.get("revision")}
    if issubclass(modality, EncoderModality):
        revision = str(source["revision"]) if source["revision"] else None
        source["encoder"], source["revision"] = pretrained.locate(str(source["encoder"]), revision, role="encoder")
    return modality.variant({**asked, **source}), preset, source


def modality_class(spec: ModalitySpec) -> type[Modality]:
    return _settle(spec)[0]


def build_modality(
    spec: ModalitySpec, device: torch.device, *, new: bool = True, max_tiles: int | None = None
) -> Modality:
    modality, preset, source = _settle(spec)
    defaults = {"placeholder": f"<{spec.builder}>", "data_key": f"{spec.builder}s", **modality.defaults, **preset}
    if new and "grid" in modality.Settings.model_fields:  # A stored modality that has no grid was trained without one.
        defaults.setdefault("grid", "find")
    if new and modality.media_type in ("audio", "video", "signal") and not spec.builder.startswith("original:"):
        defaults["media_version"] = 2
    values = complete_settings(defaults, {**spec.given(), **source})
    if max_tiles and "max_tiles" in modality.Settings.model_fields:
        values["max_tiles"] = max_tiles
    settings = modality.Settings.parse(values, where=f"modality {spec.builder}")
    settings.for_projector()  # So that an unknown projector or option is refused before the encoder loads.
    try:
        with torch.no_grad():
            return modality(settings, device)
    except MultiTokenError:
        raise
    except ImportError as error:
        raise MultiTokenError(f"The modality {spec.builder} needs a package. Install it: {summary(error)}") from error
    except Exception as error:
        if not issubclass(modality, EncoderModality):
            raise  # The author of a modality wants the traceback.
        raise MultiTokenError(
            f"{settings.encoder} cannot serve as the encoder of {spec.builder} ({summary(error)}). "
            f"Choose an encoder of {modality.media_type}, or another builder."
        ) from error


def build_modalities(
    specs: Sequence[ModalitySpec], device: torch.device, *, new: Collection[str], max_tiles: int | None
) -> dict[str, Modality]:
    modalities = [build_modality(spec, device, new=spec.name in new, max_tiles=max_tiles) for spec in specs]
    for field in ("placeholder", "data_key", "name"):
        values = [getattr(modality.settings, field) for modality in modalities]
        if repeated := [value for value in values if values.count(value) > 1]:
            raise MultiTokenError(
                f"Two modalities have the {field} {repeated[0]}. Give each its own name, placeholder and data_key "
                "under `modalities:` in a --config file."
            )
    if (max_tiles or 1) > 1 and not any(
        (getattr(modality.settings, "max_tiles", 1) or 1) > 1 for modality in modalities
    ):
        raise MultiTokenError("No modality of this model cuts pictures into tiles. Remove --max_tiles.")
    by_name = {modality.settings.name: modality for modality in modalities}
    for modality in modalities:
        modality.meet(by_name)
    return by_name


def complete_settings(defaults: Values, given: Values) -> dict[str, object]:
    defaults = {"projector": "mlp", "pooling": "none", **defaults}
    pooling = str(given["pooling"] if "pooling" in given else _pooling(defaults, given))
    projector = str(given["projector"] if "projector" in given else _projector(defaults, pooling))
    usual = defaults if projector == defaults["projector"] else {}  # A builder's counts are for its own projector.
    counts = {"factor": _factor(projector, usual, given), "tokens": _tokens(projector, pooling, usual, given)}
    return {**defaults, **given, "pooling": pooling, "projector": projector, **counts}


def _pooling(defaults: Values, given: Values) -> object:
    projector = given.get("projector")
    is_plugin = projector is not None and projector not in PROJECTORS.built_in
    if is_plugin or projector in ("stack", "pixel_shuffle", "resampler"):  # These shorten the rows themselves.
        return "none"
    if projector == "expand" and defaults["projector"] != "expand":  # It makes several tokens of each row.
        return "mean"
    if given.get("tokens") and (projector or defaults["projector"]) in ("mlp", "stack", "temporal"):
        return "adaptive"
    return defaults["pooling"]


def _projector(defaults: Values, pooling: str) -> object:
    if pooling == defaults["pooling"]:
        return defaults["projector"]
    return "expand" if pooling in ("mean", "cls") else "mlp"


def _factor(projector: str, usual: Values, given: Values) -> object:
    if projector in _USUAL_FACTOR:
        return given.get("factor", usual.get("factor") or _USUAL_FACTOR[projector])
    if projector not in PROJECTORS.built_in:
        return given.get("factor", 1)
    if given.get("factor", 1) != 1:
        raise MultiTokenError("factor applies only to the stack, pixel_shuffle and temporal projectors. Remove it.")
    return 1


def _tokens(projector: str, pooling: str, usual: Values, given: Values) -> object:
    by_projector = projector in _USUAL_TOKENS
    by_pooling = pooling == "adaptive"
    if by_projector and by_pooling:
        raise MultiTokenError(f"Adaptive pooling and the {projector} projector both set tokens. Use one.")
    if by_projector or by_pooling:
        return given.get("tokens", usual.get("tokens") or _USUAL_TOKENS.get(projector, _USUAL_POOLED_TOKENS))
    if projector not in PROJECTORS.built_in:
        return given.get("tokens")
    if given.get("tokens"):
        raise MultiTokenError("tokens needs adaptive pooling, or the expand or resampler projector. Choose one.")
    return None
