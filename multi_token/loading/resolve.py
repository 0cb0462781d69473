"""The cheap and fallible half of building a model: everything but the language model's weights."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase

from multi_token.errors import MultiTokenError
from multi_token.inputs.original_template import OriginalPrompter
from multi_token.inputs.processor import Processor
from multi_token.inputs.rendering import switch_thinking_on
from multi_token.inputs.template import Prompter
from multi_token.loading import language_model
from multi_token.loading.description import ModelDescription
from multi_token.modalities import pretrained
from multi_token.modalities.base import ModalitySettings
from multi_token.modalities.encoder import Encoder
from multi_token.modalities.encoder_modality import EncoderModality
from multi_token.modalities.registry import build_modalities, builder_class
from multi_token.settings.text import read_json_object

logger = logging.getLogger(__name__)
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")


@dataclass(frozen=True)
class ResolvedModel:
    """Enough to read and check rows."""

    description: ModelDescription  # Its base is now an absolute path, or a hub id with its commit.
    config: PreTrainedConfig
    processor: Processor


def resolve(
    description: ModelDescription, encoder_device: torch.device, half: torch.dtype | None = None
) -> ResolvedModel:
    """Off a CPU, encoders compute in `half`."""
    description = _located(description)
    config = language_model.read_config(description)
    tokenizer = _load_tokenizer(description)
    modalities = build_modalities(
        description.modalities, encoder_device, new=description.untrained, max_tiles=description.max_tiles
    )
    prompter = _prompter(description, tokenizer, {name: modality.settings for name, modality in modalities.items()})
    text_config = config.get_text_config()
    context = getattr(text_config, "max_position_embeddings", None) or min(tokenizer.model_max_length, 32_768)
    processor = Processor(prompter, modalities, context, text_config.vocab_size).with_questions(description.questions)
    for name, encoder in processor.encoders.items():
        encoder.half_dtype = half
        _check_encoder(encoder, description)
        if tuned := description.tuned_encoders.get(name):
            encoder.load(tuned)
    return ResolvedModel(description, config, processor)


def _located(description: ModelDescription) -> ModelDescription:
    """A pinned revision that is gone gives way only if the weights can be compared, or the user has named the part."""
    base, specs = description.base, []
    if not description.weights_folder:
        may_move = bool(base.signature or description.replaced_base)
        name, revision = pretrained.locate_pinned(base.name, base.revision, role="base model", may_move=may_move)
        base = base.model_copy(update={"name": name, "revision": revision})
    for spec in description.modalities:
        is_stored = (tuned := description.tuned_encoders.get(spec.name)) and tuned.tuning == "full"
        is_checked = spec.name in description.encoder_checksums or spec.encoder == description.base.name
        may_move = bool(is_stored or is_checked or spec.name in description.named_encoders)
        if spec.encoder and spec.revision and may_move and issubclass(builder_class(spec.builder), EncoderModality):
            _, revision = pretrained.locate_pinned(spec.encoder, spec.revision, role="encoder", may_move=True)
            spec = spec.model_copy(update={"revision": revision})
        specs.append(spec)
    return replace(description, base=base, modalities=tuple(specs))


def _check_encoder(encoder: Encoder, description: ModelDescription) -> None:
    settings = encoder.modality.settings
    if encoder.checksum == description.encoder_checksums.get(settings.name, encoder.checksum):
        return
    fault = f"The weights of {settings.encoder or settings.name} are not those of the encoder that was trained with."
    if settings.name not in description.named_encoders:
        raise MultiTokenError(
            f"{fault} Name a true copy with --encoder_name_or_path, or name this one there to use it anyway."
        )
    logger.warning(fault)


def _load_tokenizer(description: ModelDescription) -> PreTrainedTokenizerBase:
    source, revision = description.base.name, description.base.revision
    if description.tokenizer_folder:
        source, revision = str(description.tokenizer_folder), None
    if not any(pretrained.find_file(source, file, revision) for file in _TOKENIZER_FILES):
        raise MultiTokenError(f"{source} has no tokenizer. Add its tokenizer.json, or its tokenizer.model.")
    tokenizer = pretrained.load_part(AutoTokenizer, source, revision, what="a tokenizer")
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise MultiTokenError(
            f"The tokenizer of {source} is not built on the tokenizers library. Add a tokenizer.json."
        )
    tokenizer.chat_template = description.chat_template or tokenizer.chat_template
    if not tokenizer.chat_template:
        raise MultiTokenError(
            f"{source} has no chat template. Use an instruct model, or give a Jinja one with --chat_template."
        )
    if description.enable_thinking and "enable_thinking" not in str(tokenizer.chat_template):
        raise MultiTokenError(f"The chat template of {source} has no such switch. Remove --enable_thinking.")
    return switch_thinking_on(tokenizer) if description.enable_thinking else tokenizer


def _prompter(
    description: ModelDescription, tokenizer: PreTrainedTokenizerBase, modalities: Mapping[str, ModalitySettings]
) -> Prompter:
    source, revision = description.weights_source
    generation_file = pretrained.find_file(source, "generation_config.json", revision)
    stops = read_json_object(generation_file).get("eos_token_id") if generation_file else None
    stop_ids = [stop for stop in (stops if isinstance(stops, list) else [stops]) if isinstance(stop, int)]
    if description.prompt_style == "template":
        return Prompter(tokenizer, modalities, stop_ids)
    if pretrained.find_file(source, "tokenizer.json", revision):
        return OriginalPrompter(tokenizer, modalities, stop_ids, None)
    return OriginalPrompter(tokenizer, modalities, stop_ids, pretrained.find_file(source, "tokenizer.model", revision))
