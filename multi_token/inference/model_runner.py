"""One forward pass over the next tokens of many sequences, replayed from a CUDA graph where that is possible."""

import itertools
import logging
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from multi_token.backbone import Placement, placements, with_axes
from multi_token.errors import summary
from multi_token.inference import paged_attention
from multi_token.inference.attention import AttentionMetadata, Group
from multi_token.inference.block_manager import blocks_for
from multi_token.inference.cache import KVCache
from multi_token.inference.lora import routing_of
from multi_token.inference.recurrent import RecurrentMixers, RecurrentState, recurrent_layers
from multi_token.inputs.prompt import Span
from multi_token.model import MultimodalLM

logger = logging.getLogger(__name__)
Step = Callable[[], Tensor]
Recorder = Callable[[Step], Step]
_MOST_ROWS, _MOST_PLACES = 64, 65_536  # Past these the arithmetic takes longer than the Python does.
_FEWEST_PLACES = 256
_GROUP_TOKENS = 32_768  # Bounds what one call copies out of the KV cache.


class Token(NamedTuple):
    id: int
    position: int
    block_table: list[int]
    shift: int = 0


class CudaRecorder:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.graphs: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()

    def __call__(self, step: Step) -> Step:
        with torch.cuda.device(self.device):
            side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                step()  # Libraries set themselves up in their first call, which must not be recorded.
            torch.cuda.current_stream().wait_stream(side)
            # They can share their memory, since each one's logits are used before another is replayed.
            pool = next((other.pool() for other in self.graphs), None)
            with torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):  # Encoders have other threads.
                logits = step()
            self.graphs.add(graph)

        def replay() -> Tensor:
            graph.replay()
            return logits

        return replay


def recorder_for(device: torch.device) -> Recorder | None:
    return CudaRecorder(device) if device.type == "cuda" else None


class StepGraphs:
    """A graph for each number of rows and of blocks, both rounded up to a power of two. Each token is a row."""

    def __init__(
        self, step: Callable[[Tensor, Tensor, Group], Tensor], record: Recorder, device: torch.device, block_size: int
    ) -> None:
        self.step, self.record, self.device, self.block_size = step, record, device, block_size
        self.failed = False
        self._graphs: dict[tuple[int, int], tuple[Tensor, Step]] = {}

    def forget(self) -> None:
        self._graphs.clear()

    def run(self, tokens: Sequence[Token]) -> Tensor | None:
        """Logits that are good until the next call, or None for a step that is not to be replayed."""
        rows = _power_of_two(len(tokens))
        places = max(_FEWEST_PLACES, *(token.position + 1 for token in tokens))
        blocks = _power_of_two(blocks_for(places, self.block_size))
        if self.failed or rows > _MOST_ROWS or rows * blocks * self.block_size > _MOST_PLACES:
            return None
        # Spare rows repeat the last, and so write again what it writes.
        padded = [*tokens, *[tokens[-1]] * (rows - len(tokens))]
        values = torch.tensor(
            [[token.id, token.position, token.shift, *(token.block_table + [0] * blocks)[:blocks]] for token in padded]
        )
        if (rows, blocks) not in self._graphs:
            try:
                self._graphs[rows, blocks] = self._capture(values.to(self.device))
            except Exception as error:
                logger.warning("Decoding goes on without CUDA graphs: %s.", summary(error))
                self.failed = True
                return None
        inputs, replay = self._graphs[rows, blocks]
        inputs.copy_(values)
        return replay()

    def _capture(self, inputs: Tensor) -> tuple[Tensor, Step]:
        group = Group(inputs[:, 3:], inputs[:, 1:2], (inputs.shape[1] - 3) * self.block_size)
        return inputs, self.record(lambda: self.step(inputs[:, 0], inputs[:, 2], group))


def _power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


@dataclass(eq=False)
class SequenceInput:
    """The tokens that one sequence adds in this step. `past_length` tokens are already in the KV cache."""

    block_table: list[int]
    past_length: int
    ids: list[int]
    spans: Sequence[Span] = ()
    scored: int = 1  # Logits are wanted after so many of its last tokens.
    checkpoint: str = ""
    shift: int = 0  # How far the spans that it has passed have moved its positions.
    state: RecurrentState = field(default_factory=RecurrentState)

    @property
    def end(self) -> int:
        return self.past_length + len(self.ids)


def _layer_kinds(config: PreTrainedConfig) -> list[str]:
    return getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers


def layer_windows(config: PreTrainedConfig) -> list[int | None]:
    window = getattr(config, "sliding_window", None)
    return [window if kind == "sliding_attention" else None for kind in _layer_kinds(config)]


def why_unsupported(model: MultimodalLM) -> str | None:
    """What a flat batch would get wrong, as far as the configuration shows."""
    config, recurrent = model.config.get_text_config(), recurrent_layers(model.config)
    kinds = {kind for index, kind in enumerate(_layer_kinds(config)) if index not in recurrent}
    if other := kinds - {"full_attention", "sliding_attention"}:
        return f"it has layers of the kind {min(other)}"
    if not kinds:
        return "all its layers are recurrent"
    if recurrent and routing_of(model.lm):
        return "its recurrent layers cannot mix several adapters"
    if any(kind in str(getattr(config, "rope_parameters", "")) for kind in ("'dynamic'", "'longrope'")):
        return "its position encoding depends on the longest sequence in a batch"
    return None


def group_inputs(inputs: Sequence[SequenceInput]) -> list[list[SequenceInput]]:
    """In the order of the flat row: single tokens of similar lengths together, and then each chunk alone."""
    groups: list[list[SequenceInput]] = []
    for sequence in sorted(
        (sequence for sequence in inputs if len(sequence.ids) == 1), key=lambda sequence: sequence.end
    ):
        if not groups or sequence.end > 1.5 * groups[-1][0].end + 32 or sequence.end * len(groups[-1]) > _GROUP_TOKENS:
            groups.append([])
        groups[-1].append(sequence)
    return groups + [[sequence] for sequence in inputs if len(sequence.ids) > 1]


def _kernel_for(model: MultimodalLM) -> Literal["cpu", "cuda"] | None:
    if paged_attention.has_flash_kernel(model.device, model.dtype):
        return "cuda"
    return "cpu" if model.device.type == "cpu" and model.dtype == torch.float32 else None


class ModelRunner:
    def __init__(self, model: MultimodalLM) -> None:
        self.model = model
        self.kv_cache = KVCache(_kernel_for(model))
        self.device = model.device
        self.windows = layer_windows(model.config.get_text_config())
        self.graphs: StepGraphs | None = None
        self.routing = routing_of(model.lm)
        self.mixers = RecurrentMixers(model.config) if recurrent_layers(model.config) else None

    def resize(self, blocks: int) -> None:
        if self.graphs:
            self.graphs.forget()  # They hold the KV cache's addresses.
        self.kv_cache.resize(blocks)

    def forward(self, inputs: Sequence[SequenceInput]) -> Tensor:
        """The wanted logits, sequence by sequence, on the model's device. Their blocks must be in the KV cache."""
        if self.graphs and not any(sequence.spans for sequence in inputs):
            tokens = [
                Token(sequence.ids[n], sequence.past_length + n, sequence.block_table, sequence.shift)
                for sequence in inputs
                for n in range(len(sequence.ids))
            ]
            if (logits := self.graphs.run(tokens)) is not None:
                return logits[self._scored_places(inputs, inputs)]
        groups = group_inputs(inputs)
        ordered = [sequence for group in groups for sequence in group]
        pieces = []
        for has_media, run in itertools.groupby(ordered, lambda sequence: bool(sequence.spans)):
            if has_media:
                pieces += [self._embed(sequence.ids, sequence.spans, sequence.past_length) for sequence in run]
            else:
                pieces.append(self._embed([token for sequence in run for token in sequence.ids], (), 0))
        if self.routing:
            self.routing.route([sequence.checkpoint for sequence in ordered for _ in sequence.ids])
        if self.mixers:
            self.mixers.plan([(sequence.state, sequence.past_length, len(sequence.ids)) for sequence in ordered])
        metadata = AttentionMetadata(self.kv_cache, [self._group(group) for group in groups])
        ids = torch.tensor([[token for sequence in ordered for token in sequence.ids]], device=self.device)
        starts = itertools.accumulate((len(sequence.ids) for sequence in ordered), initial=0)
        placed = [
            place
            for sequence, start in zip(ordered, starts, strict=False)
            for place in placements([sequence.spans], (1, len(sequence.ids)), sequence.past_length, start)
        ]
        positions = self._axes(ordered) if self.model.backbone.has_axes else metadata.positions[None]
        wanted = self._scored_places(inputs, ordered)
        return self._logits(ids, torch.cat(pieces, dim=1), placed, positions, metadata, wanted)

    def fixed_step(self, ids: Tensor, shifts: Tensor, group: Group) -> Tensor:
        """The logits after one token for each row of the group. Nothing in it reads a tensor on the host."""
        metadata = AttentionMetadata(self.kv_cache, [group])
        positions = metadata.positions[None]
        if self.model.backbone.has_axes:
            positions = torch.stack([positions, *[positions + shifts] * 3])
        return self._logits(ids[None], self.model.get_input_embeddings()(ids[None]), (), positions, metadata, 0)

    def _axes(self, ordered: Sequence[SequenceInput]) -> Tensor:
        parts = []
        for sequence in ordered:
            plain = torch.arange(sequence.past_length, sequence.end)[None]
            parts.append(with_axes(plain, [sequence.spans], sequence.past_length))
            parts[-1][1:] += sequence.shift
        return torch.cat(parts, 2).to(self.device)

    def _logits(
        self,
        ids: Tensor,
        embeddings: Tensor,
        placed: Sequence[Placement],
        positions: Tensor,
        metadata: AttentionMetadata,
        wanted: Tensor | int,
    ) -> Tensor:
        options = {"attention_metadata": metadata, "windows": self.windows, "use_cache": False}
        logits = self.model.run_lm(ids, embeddings, placed, positions, wanted, **options).logits[0]
        return logits if self.model.backbone.selects_logits or isinstance(wanted, int) else logits[wanted]

    def _scored_places(self, inputs: Sequence[SequenceInput], ordered: Sequence[SequenceInput]) -> Tensor:
        """In the flat row. With none wanted there is still one, since kernels take no empty input."""
        ends = dict(zip(ordered, itertools.accumulate(len(sequence.ids) for sequence in ordered), strict=True))
        places = [place for sequence in inputs for place in range(ends[sequence] - sequence.scored, ends[sequence])]
        return torch.tensor(places or [0], device=self.device)

    def _group(self, inputs: list[SequenceInput]) -> Group:
        length = inputs[-1].end
        width = blocks_for(length, self.kv_cache.block_size)
        tables = torch.tensor([(sequence.block_table + [0] * width)[:width] for sequence in inputs], device=self.device)
        positions = torch.tensor(
            [list(range(sequence.past_length, sequence.end)) for sequence in inputs], device=self.device
        )
        placed = placements([inputs[0].spans], (1, len(inputs[0].ids)), inputs[0].past_length)
        two_way = [(place.columns, place.span["two_way"]) for place in placed if place.span.get("two_way")]
        is_chunk = len(inputs[0].ids) > 1
        return Group(tables, positions, length, inputs[0].past_length == length - 1, two_way if is_chunk else ())

    def _embed(self, ids: list[int], spans: Sequence[Span], past_length: int) -> Tensor:
        row = torch.tensor([ids], device=self.device)
        return self.model.prepare_inputs_labels_for_multimodal(row, [spans], past_length)[0]
