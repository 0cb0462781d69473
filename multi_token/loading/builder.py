"""The one builder of models, and the model that remembers what it was built from."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Self

import torch
from torch import Tensor
from transformers import PreTrainedModel

from multi_token.errors import MultiTokenError, summary
from multi_token.inputs.processor import Processor
from multi_token.loading import import_check, language_model
from multi_token.loading.adapter import Adapter, is_adapter_weight
from multi_token.loading.checksums import checksum
from multi_token.loading.description import ModelDescription
from multi_token.loading.precision import Precision
from multi_token.loading.resolve import ResolvedModel
from multi_token.modalities.base import Modality
from multi_token.modalities.projectors import Projector
from multi_token.modalities.spliced import Spliced
from multi_token.model import MultimodalLM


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
        description = resolved.description
        stock = language_model.load_base(description, resolved.config, precision, device)
        imported = [
            one for one in resolved.processor.modalities.values() if isinstance(one, Spliced) and description.is_import
        ]
        template = resolved.processor.prompter.tokenizer.chat_template
        expected = [import_check.ask_stock_model(stock, modality, template) for modality in imported]
        lm, base_weights = language_model.take_lm(stock, description)
        del stock  # So that the layers which are narrowed below are freed.
        if not description.weights_folder:
            description = replace(description, base=language_model.checked_base(lm, description))
        projectors = _build_projectors(lm, resolved, base_weights)
        lm = language_model.finish_lm(lm, description, precision)
        model = cls(lm, projectors, resolved.processor, description, precision)
        for answer in expected:
            import_check.check_import(model, answer, exact=precision.bits == 32 and precision.storage != "gguf")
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
        self._description = replace(description, projectors={}, tuned_encoders={}, adapter=merged_adapter)
        self._lm_checksum, self._projector_checksums = self._checksums()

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

    def use(self, processor: Processor) -> None:
        """Takes a changed copy of its processor. A modality with other settings gets a projector at random."""
        description = self.describe()
        for index, (name, modality) in enumerate(processor.modalities.items()):
            if modality.settings != self.processor.modalities[name].settings:
                self.projectors[index] = _new_projector(self.stock_lm, modality)
            self.encoders[index] = processor.encoders[name]
        self.processor = processor
        self.remember(description)

    def convert_lm(self, precision: Precision, device: torch.device) -> None:
        """Brings the LM to a precision for training, by reading it again if it was merged, narrowed or repacked."""
        description, present = self.describe(), self.precision
        is_merged = self._description.adapter is not None and not description.lm_changed
        same_storage = (present.bits, present.storage) == (precision.bits, precision.storage)
        same_numbers = same_storage and self.dtype == precision.dtype
        passes_gradients = present.trainable or present.storage == "plain"
        if is_merged or not (same_numbers and passes_gradients):
            if not description.lm_changed:
                base = language_model.load_base(description, language_model.read_config(description), precision, device)
                lm, _ = language_model.take_lm(base, description)
                self.lm = language_model.finish_lm(lm, description, precision)
                self.config = lm.config
            elif precision.bits == 32:
                self.lm.float()
            else:
                raise MultiTokenError(f"The language model has changed. Save it, and load it in {precision.bits} bits.")
        self.precision = precision
        self.remember(description)

    def _checksums(self) -> tuple[int, dict[str, int]]:
        lm_weights = (weight for name, weight in self.lm.named_parameters() if not is_adapter_weight(name))
        projectors = {name: checksum(projector.parameters()) for name, projector in self.named_projectors().items()}
        return checksum(lm_weights), projectors


def _new_projector(lm: PreTrainedModel, modality: Modality) -> Projector:
    table = lm.get_input_embeddings()
    with torch.no_grad():  # Through the module, since some families scale what the table holds.
        sample = table(torch.arange(0, table.num_embeddings, table.num_embeddings // 1000 + 1, device=lm.device))
    scale = float(sample.float().square().mean().sqrt())
    return Projector(modality.settings, modality.feature_size, sample.shape[1], scale).to(lm.device)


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
    own = {key.removeprefix(f"{name}."): value for key, value in weights.items() if key.startswith(f"{name}.")}
    try:
        projector.load_state_dict(own, strict=True)
    except RuntimeError as error:
        raise MultiTokenError(
            f"The projector of {name} is incomplete, or was trained for another encoder or base model: {summary(error)}"
        ) from error
