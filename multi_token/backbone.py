"""Calls a stock model with our spans in its input.

A plain language model takes embeddings. A native model, and one that looks up more than an embedding for each token,
runs its own `forward` on ids, and a hook on its text model writes the spans in.
"""

import contextlib
import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from multi_token import compat
from multi_token.inputs.prompt import Span
from multi_token.modalities.native import TOKEN_TYPE_NAMES, language_model_path

Spans = Sequence[Sequence[Span]]  # For each row of a batch.
# cuDNN plans each shape anew, and nearly every step has another.
_WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Placement(NamedTuple):
    """Where a part of a span lies among the tokens of one pass."""

    rows: slice
    columns: slice
    span: Span
    part: slice


def placements(spans: Spans, shape: Sequence[int], past_length: int, offset: int = 0) -> list[Placement]:
    """For a pass of this (rows, tokens) shape that starts at `past_length`. `offset` is added to the columns."""
    found = []
    for index, row in enumerate(spans):
        copies = shape[0] // len(spans)  # Beams and returned sequences repeat each row.
        for span in row:
            start = span["start"] - past_length
            first, last = max(start, 0), min(start + span["length"], shape[1])
            if first < last:
                rows, columns = slice(index * copies, (index + 1) * copies), slice(first + offset, last + offset)
                found.append(Placement(rows, columns, span, slice(first - start, last - start)))
    return found


def with_axes(plain: Tensor, spans: Spans, past_length: int, mask: Tensor | None = None) -> Tensor:
    """From (rows, tokens) positions to (4, rows, tokens): those, and then time, height and width."""
    axes = plain.repeat(4, 1, 1)
    for rows, columns, span, part in placements(spans, plain.shape, past_length):
        if "positions" in span:
            offsets = span["positions"][part].T.to(plain.device) - torch.arange(
                part.start, part.stop, device=plain.device
            )
            axes[1:, rows, columns] += offsets[:, None]
    for index, row in enumerate(spans):
        rows = slice(index * (copies := len(plain) // len(spans)), (index + 1) * copies)
        for span in (span for span in row if span.get("shift")):
            end = max(span["start"] + span["length"] - past_length, 0)
            if mask is not None and mask.ndim == 4 and end:  # Packed as a tree.
                follows = mask[rows, 0, end:, end - 1] == 0
            else:  # Packed end to end, the next prompt starts again at 0.
                follows = (plain[rows, end:] != 0).cummin(1).values
            axes[1:, rows, end:] += span["shift"] * follows
    return axes


@dataclass(frozen=True)
class _Splice:
    """It passes through the stock `forward` as a keyword, so the hook needs no state."""

    embeddings: Tensor
    placed: Sequence[Placement]


def _write_spans(
    text_model: nn.Module, arguments: tuple[object, ...], keywords: dict[str, Tensor]
) -> tuple[tuple[object, ...], dict[str, Tensor]] | None:
    if not isinstance(splice := keywords.pop("splice", None), _Splice):
        return None
    if (ids := keywords.pop("input_ids", None)) is not None:
        look_up = getattr(text_model, "get_per_layer_inputs")  # noqa: B009
        keywords["per_layer_inputs"] = look_up(*[ids, None][: len(inspect.signature(look_up).parameters)])
        keywords["inputs_embeds"] = splice.embeddings
    theirs = keywords["inputs_embeds"]
    is_media = torch.zeros(theirs.shape[:2], dtype=torch.bool, device=theirs.device)
    for rows, columns, _, _ in splice.placed:
        is_media[rows, columns] = True
    keywords["inputs_embeds"] = torch.where(is_media[..., None], splice.embeddings.to(theirs), theirs)
    if stacked := [place for place in splice.placed if "deep_stack" in place.span]:
        layers = theirs.new_zeros(*is_media.shape, *stacked[0].span["deep_stack"].shape[1:])
        for rows, columns, span, part in stacked:
            layers[rows, columns] = span["deep_stack"][part].to(theirs)
        keywords |= {"visual_pos_masks": is_media, "deepstack_visual_embeds": layers[is_media].transpose(0, 1)}
    return arguments, keywords


def text_model_of(lm: PreTrainedModel) -> nn.Module:
    """The part of a native model that is a language model, or else the model itself."""
    return lm if lm.config.get_text_config() is lm.config else lm.get_submodule(language_model_path(lm))


class Backbone:
    def __init__(self, stock: PreTrainedModel) -> None:
        config, takes = stock.config.get_text_config(), inspect.signature(stock.forward).parameters
        self.selects_logits = "logits_to_keep" in takes
        self.looks_up_ids = bool(getattr(config, "hidden_size_per_layer_input", None))
        self.takes_ids = isinstance(stock, PreTrainedModel) and (self.looks_up_ids or config is not stock.config)
        self.has_axes = self.takes_ids and hasattr(stock.base_model, "get_rope_index")
        self.token_types_name = next((name for name in TOKEN_TYPE_NAMES if name in takes), None)
        self.pad_id = getattr(config, "pad_token_id", None) or 0
        if self.takes_ids:
            text_model = cast(nn.Module, text_model_of(stock).base_model)
            if not compat.has_pre_hook(text_model, _write_spans):
                text_model.register_forward_pre_hook(_write_spans, with_kwargs=True)

    def token_types(self, ids: Tensor, placed: Sequence[Placement], past_length: int) -> dict[str, Tensor]:
        """From these the stock model builds the masks under which a picture's tokens see one another."""
        if not (two_way := [place for place in placed if place.span.get("two_way")]):
            return {}
        types = ids.new_zeros(len(ids), past_length + ids.shape[1])
        for rows, columns, span, _ in two_way:
            types[:, past_length:][rows, columns] = span["token_type"]
        return {str(self.token_types_name): types}

    def run(
        self, lm: nn.Module, ids: Tensor, embeddings: Tensor, placed: Sequence[Placement], **options: object
    ) -> ModelOutput:
        with sdpa_kernel(_WITHOUT_CUDNN) if ids.is_cuda else contextlib.nullcontext():
            if not self.takes_ids:
                return lm(inputs_embeds=embeddings, **options)
            return lm(input_ids=self._ids_under(placed, ids), splice=_Splice(embeddings, placed), **options)

    def _ids_under(self, placed: Sequence[Placement], ids: Tensor) -> Tensor:
        if self.looks_up_ids and placed:
            ids = ids.clone()
            for rows, columns, span, part in placed:  # A description is read as its text would be.
                ids[rows, columns] = ids.new_tensor(span["token_ids"][part]) if "token_ids" in span else self.pad_id
        return ids
