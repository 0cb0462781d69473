"""The wrapper around a stock language model, and the splice."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import cast

import torch
from torch import Tensor, nn
from transformers import (
    Cache,
    GenerationConfig,
    GenerationMixin,
    LogitsProcessor,
    LogitsProcessorList,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.utils import ModelOutput

from multi_token import compat
from multi_token.backbone import Backbone, Placement, Spans, placements, with_axes
from multi_token.errors import MultiTokenError
from multi_token.inputs.processor import Processor, encode_media, features_by_key
from multi_token.inputs.prompt import IGNORE, Span, settled_answer
from multi_token.modalities.native import Native
from multi_token.projectors import Projector
from multi_token.projectors.description import DescriptionProjector
from multi_token.projectors.native import NativeInputs


class _Settled(LogitsProcessor):
    """Holds each row that has a settled answer to its tokens."""

    def __init__(self, answers: Sequence[list[int] | None], prompt_length: int) -> None:
        self.answers, self.prompt_length = answers, prompt_length

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        scores, place = scores.clone(), input_ids.shape[1] - self.prompt_length
        for beams, answer in zip(scores.chunk(len(self.answers)), self.answers, strict=True):
            if answer:
                beams.fill_(-torch.inf)[:, answer[min(place, len(answer) - 1)]] = 0
        return scores


def _add_native_inputs(span: Span, inputs: NativeInputs, modality: Native) -> None:
    span["token_type"], span["two_way"] = modality.token_type, modality.two_way
    if inputs.deep_stack is not None:
        span["deep_stack"] = inputs.deep_stack
    if inputs.positions is not None:
        span["positions"], span["shift"] = inputs.positions, int(inputs.positions.max()) + 1 - span["length"]


class MultimodalLM(compat.WrapsStockModel, PreTrainedModel, GenerationMixin):
    """Uses only the stock model's embedding table and its `forward`, so any causal LM or native model will do."""

    # Enabling it sets a flag on every layer inside that has one, and those are the LM's.
    supports_gradient_checkpointing = True

    def __init__(self, lm: PreTrainedModel, projectors: Mapping[str, Projector], processor: Processor) -> None:
        super().__init__(PreTrainedConfig())  # The LM has checked its own configuration.
        self.config = lm.config
        self.lm = lm  # First, because `dtype` and `device` follow the first parameter.
        self.encoders = nn.ModuleList(processor.encoders.values())
        self.projectors = nn.ModuleList(projectors[name] for name in processor.modalities)
        self.processor = processor
        processor.use_projectors(projectors)
        stop_ids = sorted(processor.prompt_builder.stop_ids)
        self.generation_config = GenerationConfig(eos_token_id=stop_ids, pad_token_id=stop_ids[0])
        self.backbone = Backbone(self.stock_lm)
        self.shard_like(self.stock_lm)
        self.training = False

    @property
    def has_adapter(self) -> bool:
        return hasattr(self.lm, "get_base_model")

    @property
    def stock_lm(self) -> PreTrainedModel:
        """The transformers model, without peft's wrapper."""
        return self.lm.get_base_model() if self.has_adapter else self.lm

    def named_projectors(self) -> dict[str, Projector]:
        return dict(zip(self.processor.modalities, cast(Iterable[Projector], self.projectors), strict=True))

    def get_input_embeddings(self) -> nn.Module:
        return self.lm.get_input_embeddings()

    def get_output_embeddings(self) -> nn.Module:
        return self.lm.get_output_embeddings()

    def project(self, spans: Spans) -> list[list[Span]]:
        """Copies of the spans that all hold their embeddings."""
        return self._project(spans)[0]

    def _project(self, spans: Spans) -> tuple[list[list[Span]], Tensor | None]:
        """In training, also a zero that depends on every projector and learning encoder, also those with no item.

        Ranks must call the same projectors in the same order, and a text-only batch needs a path for backward.
        """
        rows = [[span.copy() for span in row] for row in spans]
        waiting = [span for row in rows for span in row if "embeddings" not in span]
        features = features_by_key(encode_media(self.processor.encoders, [span["media"] for span in waiting]))
        zeros = []
        for name, projector in self.named_projectors().items():
            modality_spans = [span for span in waiting if span["media"]["modality"] == name]
            if not modality_spans and not self.training:
                continue
            if isinstance(projector, DescriptionProjector):
                for span in modality_spans:
                    span["embeddings"] = projector.embed(self.get_input_embeddings(), span["token_ids"], self.device)
                zeros.append(sum(weight.sum() for weight in projector.parameters()) * torch.zeros(()))
                continue
            inputs = [features[span["media"]["key"]][span["first_row"] : span["last_row"]] for span in modality_spans]
            weight = next(itertools.chain(projector.parameters(), projector.buffers(), self.parameters()))
            outputs = projector([item.to(weight.device, weight.dtype) for item in inputs or [projector.blank_item()]])
            for span, item, embeddings in zip(modality_spans, inputs, outputs[: len(inputs)], strict=True):
                if embeddings.shape != (expected := (span["length"], projector.hidden_size)):
                    raise MultiTokenError(
                        f"The projector of {name} gave tokens of shape {tuple(embeddings.shape)}, "
                        f"but its count_tokens and hidden_size promise {expected}."
                    )
                span["embeddings"] = embeddings
                if isinstance(modality := self.processor.modalities[name], Native):
                    _add_native_inputs(span, NativeInputs.unpacked(item, projector.hidden_size), modality)
            zeros.append(outputs[0].sum() * 0)
        if self.training:
            zeros += [weight.sum().to(zeros[0]) * 0 for weight in self.encoders.parameters() if weight.requires_grad]
        return rows, torch.stack(zeros).sum() if self.training and zeros else None

    def prepare_inputs_labels_for_multimodal(
        self, input_ids: Tensor, spans: Spans, past_length: int, labels: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Embeds positions [past_length, past_length + T), with media written over the part of each span in there.

        So a media position is spliced on the first pass that feeds it, and never again.
        """
        return self._splice(input_ids, spans, past_length, labels)[:2]

    def _splice(
        self, input_ids: Tensor, spans: Spans, past_length: int, labels: Tensor | None
    ) -> tuple[Tensor, Tensor | None, Spans]:
        """Also gives the spans that this pass depends on, projected."""
        embeddings = self.get_input_embeddings()(input_ids)  # (rows, T, width)
        first = 0 if self.backbone.has_axes else past_length  # There an earlier span moves the later positions.
        end = past_length + input_ids.shape[1]
        due = [[span for span in row if first - span["length"] < span["start"] < end] for row in spans]
        if not any(due) and not self.training:
            return embeddings, labels, ()

        projected, zero = self._project(due)
        embeddings = embeddings.clone() if zero is None else embeddings + zero.to(embeddings)
        labels = None if labels is None else labels.clone()
        for rows, columns, span, part in placements(projected, input_ids.shape, past_length):
            embeddings[rows, columns] = span["embeddings"][part].to(embeddings)
            if labels is not None:
                labels[rows, columns] = IGNORE
        return embeddings, labels, projected

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        spans: Spans = (),
        cache: Cache | None = None,
        labels: Tensor | None = None,
        logits_to_keep: int | Tensor = 0,
        logits_at: Tensor | None = None,
        **kwargs: object,
    ) -> ModelOutput:
        """The LM's own output for a batch from `prepare`, with the loss if the batch has labels.

        With `logits_at`, indices into the flattened batch, the logits are (len(logits_at), vocabulary).
        """
        # An empty cache is truthy and not None: only its length tells where this pass starts.
        needs_start = cache is not None and (any(spans) or self.backbone.has_axes)
        past_length = int(cast(Cache, cache).get_seq_length()) if needs_start else 0
        embeddings, labels, spans = self._splice(input_ids, spans, past_length, labels)
        placed = placements(spans, input_ids.shape, past_length)
        if self.backbone.has_axes:  # Left to itself, the stock model would go by the last prompt that it saw.
            if position_ids is None:
                position_ids = past_length + torch.arange(input_ids.shape[1], device=input_ids.device)
            position_ids = with_axes(position_ids.expand_as(input_ids), spans, past_length, attention_mask)
        kwargs |= self.backbone.token_types(input_ids, placed, past_length)
        if cache is not None:
            kwargs["cache"] = cache
        if logits_at is not None:
            kwargs["use_cache"] = False
            logits_to_keep, logits_at = self._select_logits(input_ids, logits_at)
        # Some native models' own loss takes no notice of the count that a trainer gives.
        scored_here = labels is not None and self.backbone.takes_ids
        count = kwargs.pop("num_items_in_batch", None) if scored_here else None
        kwargs |= {"attention_mask": attention_mask, "labels": None if scored_here else labels}
        output = self.run_lm(input_ids, embeddings, placed, position_ids, logits_to_keep, **kwargs)
        if scored_here:
            output = type(output)(**output, loss=ForCausalLMLoss(output.logits, labels, output.logits.shape[-1], count))
        if logits_at is not None:
            output.logits = output.logits.flatten(0, -2)[logits_at]
        return output

    def run_lm(
        self,
        ids: Tensor,
        embeddings: Tensor,
        placed: Sequence[Placement],
        position_ids: Tensor | None,
        logits_to_keep: int | Tensor,
        **kwargs: object,
    ) -> ModelOutput:
        """The one call of the language model, for training, `generate` and the engine."""
        if self.backbone.selects_logits:
            kwargs["logits_to_keep"] = logits_to_keep
        return self.backbone.run(self.lm, ids, embeddings, placed, position_ids=position_ids, **kwargs)

    def _select_logits(self, input_ids: Tensor, places: Tensor) -> tuple[int | Tensor, Tensor]:
        """The least that the LM can be asked for, and where `places` lie in what it returns."""
        if not self.backbone.selects_logits:
            return 0, places
        if len(input_ids) > 1:
            wanted, order = places.unique(return_inverse=True)
            mask = torch.zeros(input_ids.numel(), dtype=torch.bool, device=input_ids.device)
            mask.index_fill_(0, wanted, True)
            return mask.view_as(input_ids), order
        columns, order = (places % input_ids.shape[1]).unique(return_inverse=True)
        return columns, places // input_ids.shape[1] * len(columns) + order

    @torch.no_grad()
    def generate(
        self, input_ids: Tensor, spans: Spans = (), *, attention_mask: Tensor | None = None, **options: object
    ) -> Tensor | ModelOutput:
        """transformers' `generate`, with each item encoded and projected once.

        Args:
            input_ids, spans, attention_mask: As `prepare` gives them.
            **options: Any of transformers' own, such as `num_beams`.

        Example:
            batch = model.prepare(questions)
            ids = model.generate(**batch, num_beams=4, max_new_tokens=20)
            model.tokenizer.batch_decode(ids[:, batch["input_ids"].shape[1] :], skip_special_tokens=True)
        """
        if options.get("labels") is not None:
            raise MultiTokenError(
                "These rows end in an answer, so there is nothing to generate. Leave the answers out."
            )
        cache = options.get("cache")
        drafting = options.get("prompt_lookup_num_tokens") or options.get("assistant_model") is not None
        if drafting and isinstance(cache, Cache) and cache.get_seq_length():
            raise MultiTokenError("transformers decodes wrongly with both a warm cache and drafts. Use one of them.")
        mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        if any(answers := [settled_answer(row) for row in spans]):
            others = cast(Sequence[LogitsProcessor], options.get("logits_processor") or ())
            options["logits_processor"] = LogitsProcessorList([*others, _Settled(answers, input_ids.shape[1])])
        return super().generate(
            input_ids.to(self.device), attention_mask=mask.to(self.device), spans=self.project(spans), **options
        )
