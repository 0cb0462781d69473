"""Lays prompts out as tensors: padded side by side, or packed into one row that shares their common starts."""

import functools
import logging
import statistics
import sys
from collections.abc import Callable, Sequence
from typing import Self

import torch
from torch import Tensor
from transformers import PreTrainedModel

from multi_token import compat
from multi_token.inputs.prompt import IGNORE, Prompt, Span, moved

logger = logging.getLogger(__name__)
Layout = Callable[[Sequence[Prompt]], "Batch"]
_MAX_TREE_TOKENS = 2048  # Its mask is dense, so past this its attention costs more than sharing saves.


class Batch(dict[str, Tensor | list[list[Span]]]):
    """Keyword arguments for the model's `forward` or `generate`."""

    def to(self, device: torch.device | str, *, non_blocking: bool = False) -> Self:
        """Spans stay as they are: encoders and projectors fetch their own inputs."""
        tensors = {
            key: value.to(device, non_blocking=non_blocking) for key, value in self.items() if isinstance(value, Tensor)
        }
        return type(self)({**self, **tensors})


def pad_left(prompts: Sequence[Prompt]) -> Batch:
    """For `generate`. Masks come from lengths, so the id used for padding does not matter."""
    width = max(len(prompt.ids) for prompt in prompts)
    gaps = [width - len(prompt.ids) for prompt in prompts]
    pairs = list(zip(prompts, gaps, strict=True))
    return Batch(
        input_ids=torch.tensor([prompt.ids[:1] * gap + prompt.ids for prompt, gap in pairs]),
        attention_mask=(torch.arange(width) >= torch.tensor(gaps)[:, None]).long(),
        spans=[[moved(span, span["start"] + gap) for span in prompt.spans] for prompt, gap in pairs],
    )


def _padded_right(prompts: Sequence[Prompt], width: int) -> Batch:
    ids = [prompt.ids + prompt.ids[:1] * (width - len(prompt.ids)) for prompt in prompts]
    return Batch(input_ids=torch.tensor(ids), spans=[prompt.spans for prompt in prompts])


def pad_with_labels(prompts: Sequence[Prompt]) -> Batch:
    """For a `forward` that returns the loss, as any trainer expects."""
    lengths = [len(prompt.ids) for prompt in prompts]
    width = max(lengths)
    labels = [prompt.labels + [IGNORE] * (width - len(prompt.ids)) for prompt in prompts]
    mask = torch.arange(width) < torch.tensor(lengths)[:, None]
    return Batch(_padded_right(prompts, width), attention_mask=mask.long(), labels=torch.tensor(labels))


def _labelled(prompt: Prompt) -> list[int]:
    return [position for position, label in enumerate(prompt.labels) if label != IGNORE and position > 0]


def targets(prompts: Sequence[Prompt]) -> torch.Tensor:
    """The labels, in the order of the logits that `pad_right` and `pack` ask for."""
    return torch.tensor([prompt.labels[position] for prompt in prompts for position in _labelled(prompt)])


def target_counts(prompts: Sequence[Prompt]) -> list[int]:
    return [len(_labelled(prompt)) for prompt in prompts]


def pad_right(prompts: Sequence[Prompt]) -> Batch:
    """For a `forward` that gives logits only where there are labels. No token sees ahead, so it needs no mask."""
    width = max(len(prompt.ids) for prompt in prompts)
    places = [row * width + position - 1 for row, prompt in enumerate(prompts) for position in _labelled(prompt)]
    return Batch(_padded_right(prompts, width), logits_at=torch.tensor(places))


def pack_end_to_end(prompts: Sequence[Prompt], width: int) -> Batch:
    """The same logits as `pad_right`, from as few rows as hold the prompts. Their positions tell them apart."""
    rows: list[list[int]] = []
    positions: list[list[int]] = []
    spans: list[list[Span]] = []
    starts = {}
    for index in sorted(range(len(prompts)), key=lambda index: -len(prompts[index].ids)):
        prompt = prompts[index]
        row = next((row for row, ids in enumerate(rows) if len(ids) + len(prompt.ids) <= width), len(rows))
        if row == len(rows):
            rows = [*rows, []]
            positions = [*positions, []]
            spans = [*spans, []]
        starts[index] = row * width + len(rows[row])
        spans[row] += [moved(span, span["start"] + len(rows[row])) for span in prompt.spans]
        rows[row] += prompt.ids
        positions[row] += range(len(prompt.ids))
    places = [starts[index] + position - 1 for index, prompt in enumerate(prompts) for position in _labelled(prompt)]
    return Batch(
        input_ids=torch.tensor([ids + ids[:1] * (width - len(ids)) for ids in rows]),
        position_ids=torch.tensor([[*row, *range(width - len(row))] for row in positions]),
        spans=spans,
        logits_at=torch.tensor(places),
    )


def pack(prompts: Sequence[Prompt], dtype: torch.dtype) -> Batch:
    """The same logits as `pad_right`, from one row with no padding.

    The prompts form a tree: positions that agree from the start, such as the template's opening, are computed once.
    The mask lets each position see its own ancestors and nothing else.
    """
    nodes: dict[tuple[int, int | str], int] = {}  # (parent, content) -> position in the packed row
    ids: list[int] = []
    positions: list[int] = []
    paths, spans, places = [], {}, []
    for prompt in prompts:
        labelled, path = _labelled(prompt), [-1]
        for position, content in enumerate(prompt.content_keys()[: labelled[-1]]):  # The rest predicts nothing.
            path.append(nodes.setdefault((path[-1], content), len(ids)))
            if path[-1] == len(ids):
                ids.append(prompt.ids[position])
                positions.append(position)
        path = path[1:]
        paths.append(torch.tensor(path))
        places += [path[position - 1] for position in labelled]
        spans.update({path[span["start"]]: span for span in prompt.spans if span["start"] < len(path)})
    visible = torch.zeros(len(ids), len(ids), dtype=torch.bool)
    for ancestors in paths:
        visible[ancestors[:, None], ancestors] = True
    mask = torch.zeros(visible.shape, dtype=dtype).masked_fill_(~visible.tril_(), torch.finfo(dtype).min)
    return Batch(
        input_ids=torch.tensor([ids]),
        position_ids=torch.tensor([positions]),
        attention_mask=mask[None, None],
        spans=[[moved(span, start) for start, span in spans.items()]],
        logits_at=torch.tensor(places),
    )


class Packer:
    """Make it while the model is in evaluation mode."""

    def __init__(self, model: PreTrainedModel, *, packing: bool) -> None:
        self.model = model
        config = model.config.get_text_config()
        # A tree's mask replaces the model's own, so none of its rows may be long enough to need a window.
        windows = [getattr(config, name, None) for name in ("sliding_window", "attention_chunk_size", "window_size")]
        self.window = min(filter(None, windows), default=sys.maxsize)
        self.longest_row = min(_MAX_TREE_TOKENS, self.window)
        self.as_tree = functools.partial(pack, dtype=model.dtype)
        # Flash attention would index by a tree's mask, which also knows nothing of tokens that see ahead.
        two_way = any(getattr(modality, "two_way", ()) for modality in model.processor.modalities.values())
        may_branch = packing and not two_way and "flash" not in compat.attention_name(model)
        self.packing = may_branch and _is_exact(model, self.as_tree, min(self.longest_row, 8))
        self.packs_end_to_end = (
            packing and not getattr(config, "attention_chunk_size", None) and _is_exact(model, _in_one_row, 8)
        )
        if packing and not (self.packing or self.packs_end_to_end):
            logger.info("This model does not keep packed rows apart, so rows are padded and grouped by length.")

    def usually_packs(self, lengths: Sequence[int], batch_size: int) -> bool:
        typical = statistics.fmean(lengths)
        return self.packing and typical <= self.longest_row and typical * batch_size <= _MAX_TREE_TOKENS

    def arrange(self, prompts: Sequence[Prompt], *, shared_prompts: bool = False) -> Batch:
        """With `shared_prompts`, several answer one question, and a tree of any size pays if it halves the tokens."""
        lengths = [len(prompt.ids) for prompt in prompts]
        if shared_prompts and self.packing and max(lengths) <= self.window:
            counts = target_counts(prompts)
            questions = {tuple(prompt.content_keys()[:-count]) for prompt, count in zip(prompts, counts, strict=True)}
            if sum(counts) + sum(map(len, questions)) <= max(_MAX_TREE_TOKENS, sum(lengths) / 2):
                return self.as_tree(prompts).to(self.model.device)
        return self._lay_out(prompts).to(self.model.device)

    def _lay_out(self, prompts: Sequence[Prompt]) -> Batch:
        lengths = sorted(len(prompt.ids) for prompt in prompts)
        if len(prompts) == 1:
            return pad_right(prompts)
        if self.packing and lengths[-1] <= self.longest_row and sum(lengths) <= _MAX_TREE_TOKENS:
            return self.as_tree(prompts)
        if self.packs_end_to_end and "flash" in compat.attention_name(self.model):  # It skips what a mask would hide.
            return _in_one_row(prompts)
        if self.packs_end_to_end and lengths[0] + lengths[1] <= lengths[-1]:
            return pack_end_to_end(prompts, lengths[-1])
        return pad_right(prompts)


def _in_one_row(prompts: Sequence[Prompt]) -> Batch:
    return pack_end_to_end(prompts, sum(len(prompt.ids) for prompt in prompts))


@torch.no_grad()
def _is_exact(model: PreTrainedModel, layout: Layout, length: int) -> bool:
    """Tries it: recurrent layers and ALiBi ignore what keeps rows apart."""

    def logits(prompts: list[Prompt], layout: Layout) -> torch.Tensor:
        return model(**layout(prompts).to(model.device)).logits.float()[-(length - 1) :]

    def prompt(first_id: int, media_at: int) -> Prompt:
        ids = [3, *range(first_id, first_id + length - 1)]
        spans = [moved(span, media_at) for span in model.processor.trial_spans()] if length > 7 else []
        return Prompt(ids, spans, [IGNORE, *ids[1:]])

    # Gemma masks every packed row by where the first row's picture lies, which shows only if that place differs.
    first, other, last = prompt(10, 2), prompt(20, 3), prompt(30, 2)
    try:
        with torch.random.fork_rng(devices=[]):
            alone = logits([last], pad_right)
            beside_first = logits([first, last], layout)
            beside_other = logits([other, last], layout)
    except Exception as error:
        logger.debug("The packed forward raised.", exc_info=error)
        return False
    # Narrow kernels round differently for another shape, but these two have the same, so any leak shows between them.
    rounding = 1e-3 if model.dtype == torch.float32 and not getattr(model.lm, "is_quantized", False) else 0.1
    return bool(
        (beside_first - beside_other).norm() <= 1e-3 * alone.norm()
        and (beside_first - alone).norm() <= rounding * alone.norm()
    )
