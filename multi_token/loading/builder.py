"""Builds a model from its description: first all but the LM's weights, which is enough to check rows, then the rest."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self, cast

import torch
from torch import Tensor, nn
from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.integrations.mistral import convert_tekken_tokenizer

from multi_token.backbone import Backbone
from multi_token.digests import checksum
from multi_token.errors import MultiTokenError, summary
from multi_token.inputs.dialect import switch_thinking_on
from multi_token.inputs.original_template import OriginalPromptBuilder
from multi_token.inputs.processor import Processor
from multi_token.inputs.template import PromptBuilder
from multi_token.loading import hardware, language_model, native
from multi_token.loading.description import Adapter, ModelDescription, is_adapter_weight
from multi_token.loading.hardware import Precision
from multi_token.modalities import pretrained
from multi_token.modalities.base import Modality, ModalitySettings
from multi_token.modalities.encoder import Encoder
from multi_token.modalities.registry import build_modalities, builder_class
from multi_token.modalities.towers import EncoderModality
from multi_token.model import MultimodalLM
from multi_token.projectors import PROJECTORS, Projector
from multi_token.settings.modalities import ModalitySpec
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
    description: ModelDescription,
    encoder_device: torch.device,
    half: torch.dtype | None = None,
    planned: Precision | None = None,
) -> ResolvedModel:
    """Off a CPU, encoders compute in `half`. `planned` is the precision that the LM will have, if that is known."""
    description = _located(description)
    config = language_model.read_config(description)
    if planned:
        language_model.check_room(description, config, planned, encoder_device)
    tokenizer = _load_tokenizer(description)
    modalities = build_modalities(
        description.modalities, encoder_device, new=description.untrained, max_tiles=description.max_tiles
    )
    prompt_builder = _prompt_builder(
        description, tokenizer, {name: modality.settings for name, modality in modalities.items()}
    )
    text_config = config.get_text_config()
    context = getattr(text_config, "max_position_embeddings", None) or min(tokenizer.model_max_length, 32_768)
    processor = Processor(prompt_builder, modalities, context, text_config.vocab_size).with_questions(
        description.questions
    )
    processor = processor.with_answer_form(description.answer_form)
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
    if not tokenizer.eos_token and (tekken := pretrained.find_file(source, "tekken.json", revision)):
        tokenizer = convert_tekken_tokenizer(str(tekken))  # Mistral's own file names its special tokens elsewhere.
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise MultiTokenError(
            f"The tokenizer of {source} is not built on the tokenizers library. Add a tokenizer.json."
        )
    tokenizer.chat_template = description.chat_template or tokenizer.chat_template
    if not tokenizer.chat_template:
        raise MultiTokenError(
            f"{source} has no chat template. Use an instruct model, or give a Jinja one with --chat_template."
        )
    return switch_thinking_on(tokenizer) if description.enable_thinking else tokenizer


def _prompt_builder(
    description: ModelDescription, tokenizer: PreTrainedTokenizerBase, modalities: Mapping[str, ModalitySettings]
) -> PromptBuilder:
    source, revision = description.weights_source
    generation_file = pretrained.find_file(source, "generation_config.json", revision)
    stops = read_json_object(generation_file).get("eos_token_id") if generation_file else None
    stop_ids = [stop for stop in (stops if isinstance(stops, list) else [stops]) if isinstance(stop, int)]
    if description.prompt_style != "original":
        prompt_builder = PromptBuilder(tokenizer, modalities, stop_ids)
        prompt_builder.renderer.closes_reasoning = description.prompt_style == "template"
        return prompt_builder
    if pretrained.find_file(source, "tokenizer.json", revision):
        return OriginalPromptBuilder(tokenizer, modalities, stop_ids, None)
    return OriginalPromptBuilder(
        tokenizer, modalities, stop_ids, pretrained.find_file(source, "tokenizer.model", revision)
    )


class DescribedModel(MultimodalLM):
    """Knows where its weights came from and which have changed since, so that a save is whole."""

    def __init__(
        self,
        lm: PreTrainedModel,
        projectors: Mapping[str, Projector],
        processor: Processor,
        description: ModelDescription,
        precision: Precision,
    ) -> None:
        super().__init__(lm, projectors, processor)
        self.precision = precision
        self.remember(description)
        self.eval().requires_grad_(False)

    @classmethod
    def build(cls, resolved: ResolvedModel, precision: Precision, device: torch.device) -> Self:
        """The model, with every weight frozen."""
        description, precision = resolved.description, hardware.for_base(precision, resolved.config)
        stock = language_model.load_base(description, resolved.config, precision, device)
        if precision.storage == "gguf" and (
            reason := native.needs_more_than_embeddings(resolved.config, resolved.processor)
        ):
            raise MultiTokenError(f"llama.cpp cannot run this model: {reason}. Use --backend torch.")
        expected = list(native.ask_stock_model(stock, resolved.processor)) if description.is_import else []
        lm, base_weights = language_model.take_lm(stock, description)
        del stock  # So that the layers which are quantized below are freed.
        if not description.weights_folder:
            description = replace(description, base=language_model.checked_base(lm, description))
        projectors = _build_projectors(lm, resolved, base_weights)
        lm = language_model.finish_lm(lm, description, precision)
        model = cls(lm, projectors, resolved.processor, description, precision)
        if precision.storage == "plain" and precision.shards == 1 and not model.backbone.takes_ids:
            native.check_text(model)
        for answer in expected:
            native.check_import(model, answer, exact=precision.bits == 32 and precision.storage != "gguf")
        return model

    @property
    def base_name(self) -> str:
        return self._description.base.name

    @property
    def origin(self) -> ModelDescription:
        """What it was built from, or last trained to."""
        return self._description

    def remember(self, description: ModelDescription) -> None:
        """Takes `description` as true of the present weights. Only an adapter that was merged away is kept in it."""
        merged_adapter = description.adapter if self.precision.merge_adapter else None
        specs = [self._with_projector(spec) for spec in description.modalities]
        self._description = replace(
            description, modalities=tuple(specs), projectors={}, tuned_encoders={}, adapter=merged_adapter
        )
        self._lm_checksum, self._projector_checksums = self._checksums()

    def _with_projector(self, spec: ModalitySpec) -> ModalitySpec:
        """A run may have aligned the modality, whatever was asked for it."""
        if self.processor.modalities[spec.name].settings.projector != "description":
            return spec
        return spec.parse({**spec.model_dump(exclude_unset=True), "projector": "description"})

    def describe(self) -> ModelDescription:
        """The model as it is now, whatever has been done to it."""
        description, attached = self._description, Adapter.on(self.lm)
        lm_checksum, projector_checksums = self._checksums()
        changed = {name for name, value in projector_checksums.items() if value != self._projector_checksums[name]}
        two_adapters = attached is not None and description.adapter is not None
        description = description.after_changing(
            lm=lm_checksum != self._lm_checksum or two_adapters, projectors=changed
        )
        if description.lm_changed and self.precision.storage != "plain":
            raise MultiTokenError(
                f"The language model was loaded in {self.precision.bits} bits and then changed, so no checkpoint can "
                "hold it. Load it with trainable=True, or in 32 bits, before you change it."
            )
        return replace(description, adapter=attached or description.adapter, untrained=description.untrained - changed)

    def check_projectors(self) -> None:
        """Refuses a projector that `load` would not build again from its modality's settings."""
        hidden_size = cast(nn.Embedding, self.get_input_embeddings()).embedding_dim
        for name, projector in self.named_projectors().items():
            with torch.random.fork_rng(devices=[]):
                fresh = _bare_projector(self.processor.modalities[name], hidden_size)
            is_same_class = type(projector).__qualname__ == type(fresh).__qualname__  # A notebook may define it again.
            if not is_same_class or _shapes(projector) != _shapes(fresh):
                raise MultiTokenError(
                    f"The projector of {name} is not the {fresh.settings.projector} projector that its settings name, "
                    "so it could not be loaded again. Register its class with multi_token.register_projector, "
                    "and name it in the modality's `projector` setting."
                )

    def use(self, processor: Processor) -> None:
        """Takes a changed copy of its processor. A modality with other settings gets a projector at random."""
        description = self.describe()
        for index, (name, modality) in enumerate(processor.modalities.items()):
            if modality.settings != self.processor.modalities[name].settings:
                self.projectors[index] = _new_projector(self.stock_lm, modality)
            self.encoders[index] = processor.encoders[name]
        self.processor = processor
        processor.use_projectors(self.named_projectors())
        self.remember(description)

    def convert_lm(self, precision: Precision, device: torch.device) -> None:
        """Brings the LM to a precision for training, by reading it again if it was merged, quantized or repacked."""
        description, present, precision = self.describe(), self.precision, hardware.for_base(precision, self.config)
        is_merged = self._description.adapter is not None and not description.lm_changed
        same_storage = (present.bits, present.storage) == (precision.bits, precision.storage)
        same_numbers = same_storage and self.dtype == precision.dtype
        passes_gradients = present.trainable or present.storage == "plain"
        if is_merged or not (same_numbers and passes_gradients):
            if not description.lm_changed:
                base = language_model.load_base(description, language_model.read_config(description), precision, device)
                lm, _ = language_model.take_lm(base, description)
                self.lm = language_model.finish_lm(lm, description, precision)
                self.config, self.backbone = lm.config, Backbone(self.stock_lm)
            elif precision.bits == 32:
                self.lm.float()
            else:
                raise MultiTokenError(f"The language model has changed. Save it, and load it in {precision.bits} bits.")
        self.precision = precision
        self.remember(description)

    def _checksums(self) -> tuple[int, dict[str, int]]:
        lm_weights = (weight for name, weight in self.lm.named_parameters() if not is_adapter_weight(name))
        projectors = {
            name: checksum(projector.state_dict().values()) for name, projector in self.named_projectors().items()
        }
        return checksum(lm_weights), projectors


def _shapes(projector: Projector) -> dict[str, torch.Size]:
    return {key: value.shape for key, value in projector.state_dict().items()}


def _new_projector(lm: PreTrainedModel, modality: Modality) -> Projector:
    table = lm.get_input_embeddings()
    with torch.no_grad():  # Through the module, since some families scale what the table holds.
        sample = table(torch.arange(0, table.num_embeddings, table.num_embeddings // 1000 + 1, device=lm.device))
    scale = float(sample.float().square().mean().sqrt())
    projector = _bare_projector(modality, sample.shape[1])
    projector.match_scale(scale)
    return projector.to(lm.device)


def _bare_projector(modality: Modality, hidden_size: int) -> Projector:
    settings = modality.settings.for_projector()
    projector = PROJECTORS[settings.projector](settings, modality.feature_size, hidden_size)
    projector.settings, projector.feature_size, projector.hidden_size = settings, modality.feature_size, hidden_size
    return projector


def _build_projectors(
    lm: PreTrainedModel, resolved: ResolvedModel, base_weights: Mapping[str, Tensor]
) -> dict[str, Projector]:
    description, projectors = resolved.description, {}
    for name, modality in resolved.processor.modalities.items():
        projectors[name] = _new_projector(lm, modality)
        if name not in description.untrained:
            weights = base_weights if name in description.base_projectors else description.projectors
            load_projector(projectors[name], name, weights)
    if stray := [key for key in description.projectors if key.split(".")[0] not in projectors]:
        raise MultiTokenError(f"The checkpoint holds the projector weight {stray[0]}, but no such modality.")
    return projectors


def load_projector(projector: Projector, name: str, weights: Mapping[str, Tensor]) -> None:
    projector_weights = {
        key.removeprefix(f"{name}."): value for key, value in weights.items() if key.startswith(f"{name}.")
    }
    try:
        projector.load_state_dict(projector_weights, strict=True)
    except RuntimeError as error:
        raise MultiTokenError(
            f"The projector of {name} is incomplete, or was trained for another encoder or base model: {summary(error)}"
        ) from error
