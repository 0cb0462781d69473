"""Which settings transformers and llama.cpp can run. Training chooses them by this, and an export insists on them."""

import shlex
from collections.abc import Iterator, Mapping
from dataclasses import replace

from multi_token.errors import MultiTokenError
from multi_token.llama_cpp import conversion, tokenizer
from multi_token.loading.builder import ResolvedModel
from multi_token.loading.description import ModelDescription
from multi_token.loading.native import PROJECTOR_LAYERS, needs_more_than_embeddings
from multi_token.modalities.base import Modality
from multi_token.modalities.image import Picture
from multi_token.modalities.native import NativeImage
from multi_token.modalities.registry import modality_class
from multi_token.modalities.whisper import Whisper
from multi_token.settings.loading import Target
from multi_token.settings.modalities import ModalitySpec

Values = Mapping[str, object]
_WINDOW, _USUAL_FACTOR = 1500, 10  # Whisper's frames in 30 seconds.
_PLAIN: Values = {
    "pooling": "none",
    "tokens": None,
    "projector_layers": 2,
    "center_tokens": False,
    "marker_tokens": False,
}
_IMAGE: Values = {**_PLAIN, "projector": "mlp", "scale_tokens": False, "max_tiles": 1}
_SPEECH: Values = {**_PLAIN, "projector": "stack", "layer": -1, "window": "full", "transcript": False}
_UNFRAMED: Values = {"before": "", "after": ""}
_REQUIRED: Mapping[tuple[Target, str], Values] = {
    ("transformers", "image"): {**_IMAGE, "normalize_features": False, "letterbox": False},
    ("transformers", "audio"): {
        **_SPEECH,
        **{"normalize_features": False, "scale_tokens": True, "center_tokens": True, "mel_floor": None},
    },
    ("llama.cpp", "image"): {**_IMAGE, **_UNFRAMED, "layer": -2, "letterbox": True, "processor_options": {}},
    ("llama.cpp", "audio"): {
        **_SPEECH,
        **_UNFRAMED,
        **{"normalize_features": True, "scale_tokens": False, "marker_tokens": True},
        **{"frame_multiple": _WINDOW, "mel_floor": 2**-24},
    },
}
_BUILDERS = {"image": "image", "audio": "speech"}


def _required(target: Target, media_type: str, values: Values) -> dict[str, object]:
    """Where several values would do, the given one if it is among them."""
    required = dict(_REQUIRED[target, media_type])
    if media_type == "audio":
        factor = values.get("factor")
        required["factor"] = factor if isinstance(factor, int) and factor and not _WINDOW % factor else _USUAL_FACTOR
        required.setdefault("frame_multiple", required["factor"])
    else:
        required.setdefault("layer", -2 if values.get("layer", -1) == -1 else values["layer"])
    return required


def _conflicts(name: str, required: Values, values: Values) -> Iterator[str]:
    for setting, value in required.items():
        if values.get(setting, value) != value:
            wanted = f"a divisor of {_WINDOW}, such as {value}" if setting == "factor" else repr(value)
            yield f"{name} has {setting} {values[setting]!r}, not {wanted}"


def fit_to_target(description: ModelDescription, target: Target | None) -> ModelDescription:
    """Gives each new modality the settings that the target needs."""
    if target is None:
        return description
    specs: list[ModalitySpec] = []
    faults: list[str] = []
    for spec in description.modalities:
        if spec.name in description.untrained and (kind := modality_class(spec)) in (Picture, Whisper):
            required = _required(target, kind.media_type, given := spec.given())
            faults += _conflicts(spec.name, required, given)
            spec = ModalitySpec.parse({**spec.model_dump(exclude_unset=True), **required})
        specs.append(spec)
    if faults:
        raise MultiTokenError(f"--target {target} conflicts with these settings: {'; '.join(faults)}. Remove them.")
    return replace(description, modalities=tuple(specs))


def check_target(resolved: ResolvedModel, target: Target | None) -> None:
    if target and (faults := obstacles(resolved, target)):
        raise MultiTokenError(f"--target {target} could not run this model: {'; '.join(faults)}.")


def check_export(resolved: ResolvedModel, target: Target) -> None:
    if not (faults := obstacles(resolved, target)):
        return
    command = _training_command(resolved, target)
    retrain = f" This trains one that it can run: {command}." if command else ""
    instead = "As it is, --format lm exports it, and `serve --backend llama.cpp` may run it."
    if resolved.description.base.native and needs_more_than_embeddings(resolved.config, resolved.processor):
        retrain, instead = "", "`multi-token serve` runs it, and --format transformers takes it with no added sense."
    raise MultiTokenError(f"{target} cannot run this model as it was trained: {'; '.join(faults)}.{retrain} {instead}")


def is_native_modality(modality: Modality) -> bool:
    """Whether the base came with it."""
    return bool(modality.settings.template_part)


def obstacles(resolved: ResolvedModel, target: Target) -> list[str]:
    modalities = list(resolved.processor.modalities.values())
    faults, native = [], resolved.description.native
    if resolved.description.base.native and target == "transformers":
        added = [modality.settings.name for modality in modalities if modality.settings.name not in native]
        return [f"{name} was added to it, and its class has no place for that" for name in added]
    if native and (reason := needs_more_than_embeddings(resolved.config, resolved.processor)):
        return [reason]
    kinds = [modality.media_type for modality in modalities]
    if target == "transformers" and len(modalities) > 1:
        faults.append(f"it has {len(modalities)} modalities, and each class there has one")
    elif len(set(kinds)) < len(kinds):
        faults.append("it has two modalities of one kind, and a file holds one of each")
    if resolved.description.prompt_style == "original":
        faults.append("its prompts are tokenised in the original's own way")
    if target == "llama.cpp":
        of_tokenizer = tokenizer.obstacle(resolved.processor.prompt_builder.tokenizer)
        faults += filter(None, [conversion.obstacle(resolved.config.get_text_config()), of_tokenizer])
    for modality in modalities:
        faults += _modality_obstacles(resolved, modality, target)
    return faults


def _modality_obstacles(resolved: ResolvedModel, modality: Modality, target: Target) -> Iterator[str]:
    settings = modality.settings
    width = resolved.config.get_text_config().hidden_size
    if settings.projector == "native":
        if not isinstance(modality, NativeImage) or modality.config.model_type not in ("idefics3", "smolvlm"):
            yield f"{settings.name} is the model's own, and of those only SmolVLM's can be written"
        elif (modality.settings.max_tiles or 4) < 4:
            yield f"{settings.name} has too few tiles, and llama.cpp always cuts tiles (--max_tiles 4 or 16 does)"
        elif target == "transformers":
            yield f"{settings.name} has been split from its model"
    elif isinstance(modality, Picture) and is_native_modality(modality):
        tiles = modality.settings.max_tiles
        if target == "llama.cpp" and not modality.tiles_itself:
            yield f"{settings.name} is LLaVA's CLIP, whose class token llama.cpp misplaces"
        elif target == "llama.cpp" and tiles < 4:
            yield f"{settings.name} has max_tiles {tiles}, and llama.cpp always cuts tiles (--max_tiles 4 or 16 does)"
        elif not modality.tiles_itself and tiles > 1:
            yield f"{settings.name} has max_tiles {tiles}, not 1"
    elif reason := _encoder_obstacle(modality, target):
        yield f"{settings.name} {reason}"
    else:
        values = dict(settings)
        yield from _conflicts(settings.name, _required(target, modality.media_type, values), values)
        if target == "transformers" and (settings.projector_width or width) > width:
            yield f"{settings.name} has projector_width {settings.projector_width}, not at most {width}"


def _encoder_obstacle(modality: Modality, target: Target) -> str | None:
    if type(modality) is Whisper:
        return None
    if type(modality) is not Picture:
        return f"({modality.settings.encoder or modality.settings.builder}) is neither Whisper nor a grid of patches"
    config = modality.encoder.config
    if target == "llama.cpp":
        is_siglip = config.model_type == "siglip_vision_model" and config.hidden_act == "gelu_pytorch_tanh"
        return None if is_siglip else f"has the encoder {modality.settings.encoder}, which is not a SigLIP"
    patch = getattr(config, "patch_size", None)
    width, height = modality.tile_size
    is_plain = isinstance(patch, int) and modality.grid == (height // patch, width // patch)
    if is_plain and modality.extra_tokens <= 1 and hasattr(modality.encoder, "save_pretrained"):
        return None
    return f"has the encoder {modality.settings.encoder}, which gives other than its patches and one class token"


def _training_command(resolved: ResolvedModel, target: Target) -> str | None:
    """With the encoders that can stay, and the usual ones in place of the others."""
    base = resolved.description.base.name
    by_kind = {
        modality.media_type: modality
        for modality in reversed(resolved.processor.modalities.values())
        if modality.media_type in _BUILDERS
    }
    kept = list(reversed(by_kind.values()))[: 1 if target == "transformers" else 2]
    lm_fits = not conversion.obstacle(resolved.config.get_text_config())
    lm_fits = lm_fits and not tokenizer.obstacle(resolved.processor.prompt_builder.tokenizer)
    if not kept or (target == "llama.cpp" and (not lm_fits or resolved.config.model_type == "llava")):
        return None
    words = ["multi-token", "train", "--target", target, "--model_name_or_path", base]
    if new := [modality for modality in kept if not is_native_modality(modality)]:
        if target == "transformers" and (resolved.description.native or resolved.config.model_type in PROJECTOR_LAYERS):
            return None
        words += ["--modality_builder", ",".join(_BUILDERS[modality.media_type] for modality in new)]
    if staying := [modality for modality in new if not _encoder_obstacle(modality, target)]:
        encoders = (f"{_BUILDERS[modality.media_type]}={modality.settings.encoder}" for modality in staying)
        words += ["--encoder_name_or_path", ",".join(encoders)]
    return shlex.join([*words, "--dataset_path", "DATA", "--output_dir", "OUT"])
