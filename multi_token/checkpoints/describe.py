"""From a command's settings to the description of the model that they ask for."""

import logging
from dataclasses import replace
from pathlib import Path

from transformers import AutoConfig

from multi_token.checkpoints import original
from multi_token.checkpoints.read import is_checkpoint, read_checkpoint
from multi_token.errors import InputError, MultiTokenError
from multi_token.loading import native
from multi_token.loading.description import NATIVE_OPTIONS, Base, ModelDescription
from multi_token.loading.native import is_causal, is_native_model
from multi_token.modalities import pretrained
from multi_token.modalities.registry import builder_for
from multi_token.plugins import load_plugins
from multi_token.settings.loading import CheckpointSettings
from multi_token.settings.modalities import ModalitySpec
from multi_token.settings.text import decode_text
from multi_token.settings.training import ModelSettings

logger = logging.getLogger(__name__)


def describe_checkpoint(settings: CheckpointSettings) -> ModelDescription:
    load_plugins(settings.plugin)
    description = read_checkpoint(settings.model_lora_path)
    if settings.model_name_or_path:
        description = description.with_base(settings.model_name_or_path)
    if settings.encoder_name_or_path:
        description = description.with_encoders(settings.encoder_name_or_path)
    return replace(description, max_tiles=settings.max_tiles)


def describe_new_model(settings: ModelSettings) -> ModelDescription:
    """A base or a checkpoint, with the modalities that it does not have yet."""
    specs = _requested_modalities(settings)
    description = _without_replaced(_starting_point(settings, specs), specs, named=bool(settings.encoder_name_or_path))
    if settings.encoder_name_or_path and not specs and not description.modalities:
        builders = [builder_for(encoder.strip()) for encoder in settings.encoder_name_or_path.split(",")]
        specs = [ModalitySpec(builder=builder, name=builder) for builder in builders]
    finished = {spec.name: spec for spec in description.modalities}
    for spec in specs:
        if spec.name in finished:
            _check_unchanged(finished[spec.name], spec)
            description = description.with_requests_of(spec)
        else:
            description = description.with_new_modality(spec)
    if not description.modalities:
        raise MultiTokenError(
            "Give --encoder_name_or_path, or a --modality_builder such as image. In Python, give modalities."
        )
    if settings.encoder_name_or_path:
        description = description.with_encoders(settings.encoder_name_or_path, [spec.name for spec in specs])
    if settings.chat_template:
        if description.prompt_style == "original":
            raise MultiTokenError("The original's checkpoints keep their own template. Remove --chat_template.")
        description = replace(description, chat_template=_read_template(settings.chat_template))
    return replace(description, enable_thinking=settings.enable_thinking, max_tiles=settings.max_tiles)


def _requested_modalities(settings: ModelSettings) -> list[ModalitySpec]:
    """--modality_builder overrides a recipe's list, and keeps its settings for the same builder."""
    if not settings.modality_builder:
        return settings.modalities
    in_recipe = {spec.builder: spec for spec in settings.modalities}
    builders = [name.strip() for name in settings.modality_builder.split(",")]
    return [in_recipe.get(builder) or ModalitySpec(builder=builder, name=builder) for builder in builders]


def _check_unchanged(trained: ModalitySpec, asked: ModalitySpec) -> None:
    """Recipes of two stages repeat a modality. Its settings cannot change under trained weights."""
    if trained.builder.startswith("original:"):
        return
    known = trained.given()
    for setting, value in asked.given().items():
        if trained.builder.startswith("native:"):
            if setting not in ("builder", "name", "encoder", "max_tiles", *NATIVE_OPTIONS):
                raise MultiTokenError(
                    f"{asked.name} is the model's own, and has no setting {setting}. "
                    "Remove that setting, or give the modality another name to add it."
                )
        elif setting not in ("encoder", "max_tiles") and known.get(setting, value) != value:
            raise MultiTokenError(
                f"The checkpoint's {asked.name} has {setting} {known[setting]}, not {value}. "
                "Remove that setting, or give the modality another name to add it."
            )


def _starting_point(settings: ModelSettings, specs: list[ModalitySpec]) -> ModelDescription:
    if settings.model_lora_path and settings.pretrained_projectors_path:
        raise MultiTokenError("Give --model_lora_path or --pretrained_projectors_path, not both.")
    if settings.model_lora_path:
        description = read_checkpoint(settings.model_lora_path)
    elif settings.pretrained_projectors_path:
        description = _projectors_of(settings.pretrained_projectors_path, specs)
    elif settings.model_name_or_path:
        return _base_alone(settings.model_name_or_path, specs)
    else:
        raise MultiTokenError("Give --model_name_or_path, or a checkpoint to start from with --model_lora_path.")
    return description.with_base(settings.model_name_or_path) if settings.model_name_or_path else description


def _base_alone(given: str, specs: list[ModalitySpec]) -> ModelDescription:
    name, revision = pretrained.locate(given, None, role="base model")
    config = pretrained.load_part(AutoConfig, name, revision, what="a model configuration")
    plain = ModelDescription(Base(name=name, revision=revision))
    if not is_native_model(config):
        return plain
    try:
        return native.import_native_model(name, revision, config)
    except MultiTokenError as error:
        if not specs or not (is_causal(config) or is_causal(config.get_text_config())):
            raise
        logger.warning("Only the language model of %s is used. %s", given, error)
        return plain


def _without_replaced(description: ModelDescription, specs: list[ModalitySpec], *, named: bool) -> ModelDescription:
    """A modality with an encoder of its own takes the place of a native one of its name. Any other means that one."""
    replaced = {spec.name for spec in specs if named or spec.encoder not in (None, description.base.name)}
    gone = replaced & description.native if description.is_import else set()
    for name in sorted(gone):
        logger.warning("The new %s takes the place of the model's own. Give it another name to keep both.", name)
    return replace(description, modalities=tuple(spec for spec in description.modalities if spec.name not in gone))


def _projectors_of(given: str, specs: list[ModalitySpec]) -> ModelDescription:
    path = Path(given)
    if path.suffix not in (".bin", ".safetensors"):
        return read_checkpoint(given, projectors_only=True)
    if is_checkpoint(str(path.parent.absolute())):  # The original's commands name a file, also in a folder of ours.
        return read_checkpoint(str(path.parent), projectors_only=True)
    return original.import_projector(path, specs[0].builder if specs else None)


def _read_template(given: str) -> str:
    if "{{" in given or "{%" in given:
        return given
    if not Path(given).is_file():
        raise MultiTokenError(f"--chat_template is neither a Jinja template nor a file: {given}")
    try:
        return decode_text(Path(given).read_bytes())
    except InputError as error:
        raise MultiTokenError(f"{given}: {error}.") from error
