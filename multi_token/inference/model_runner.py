"""One forward pass over the next tokens of many sequences, replayed from a CUDA graph where that is possible."""

import contextlib
import itertools
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import PreTrainedConfig

from multi_token.errors import summary
from multi_token.inference.attention import AttentionMetadata, Group
from multi_token.inference.block_manager import BLOCK_SIZE, blocks_for
from multi_token.inference.cache import KVCache
from multi_token.inference.lora import routing_of
from multi_token.inputs.prompt import Span
from multi_token.model import MultimodalLM

logger = logging.getLogger(__name__)
Step = Callable[[], Tensor]
Recorder = Callable[[Step], Step]
_MOST_ROWS, _MOST_PLACES = 64, 65_536  # Past these the arithmetic takes longer than the Python does.
_FEWEST_BLOCKS = 16
_GROUP_TOKENS = 32_768  # Bounds what one call copies out of the store.
# cuDNN plans each shape anew.
_WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Token(NamedTuple):
    id: int
    position: int
    block_table: list[int]


class CudaRecorder:
    def __init__(self, device: torch.device) -> None:
        self.device = device

    def __call__(self, step: Step) -> Step:
        with torch.cuda.device(self.device):
            side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                step()  # Libraries set themselves up in their first call, which must not be recorded.
            torch.cuda.current_stream().wait_stream(side)
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):  # Encoders run in other threads.
                logits = step()

        def replay() -> Tensor:
            graph.replay()
            return logits

        return replay


def recorder_for(device: torch.device) -> Recorder | None:
    return CudaRecorder(device) if device.type == "cuda" else None


class StepGraphs:
    """A graph for each number of rows and of blocks, both rounded up to a power of two. Each token is a row."""

    def __init__(self, step: Callable[[Tensor, Group], Tensor], record: Recorder, device: torch.device) -> None:
        self.step, self.record, self.device = step, record, device
        self.failed = False
        self._graphs: dict[tuple[int, int], tuple[Tensor, Step]] = {}

    def forget(self) -> None:
        self._graphs.clear()

    def run(self, tokens: Sequence[Token]) -> Tensor | None:
        """Logits that are good until the next call, or None for a step that is not to be replayed."""
        rows = _power_of_two(len(tokens))
        blocks = _power_of_two(max(_FEWEST_BLOCKS, *(blocks_for(token.position + 1) for token in tokens)))
        if self.failed or rows > _MOST_ROWS or rows * blocks * BLOCK_SIZE > _MOST_PLACES:
            return None
        # Spare rows repeat the last, and so write again what it writes.
        padded = [*tokens, *[tokens[-1]] * (rows - len(tokens))]
        values = torch.tensor(
            [[token.id, token.position, *(token.block_table + [0] * blocks)[:blocks]] for token in padded]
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
        group = Group(inputs[:, 2:], inputs[:, 1:2], (inputs.shape[1] - 2) * BLOCK_SIZE)
        return inputs, self.record(lambda: self.step(inputs[:, 0], group))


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

    @property
    def end(self) -> int:
        return self.past_length + len(self.ids)


def layer_windows(config: PreTrainedConfig) -> list[int | None]:
    """Each layer's sliding window. Raises NotImplementedError for what a flat batch would get wrong."""
    window = getattr(config, "sliding_window", None)
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    if other := set(kinds) - {"full_attention", "sliding_attention"}:
        raise NotImplementedError(f"it has layers of the kind {min(other)}")
    if any(kind in str(getattr(config, "rope_parameters", "")) for kind in ("'dynamic'", "'longrope'")):
        raise NotImplementedError("its position encoding depends on the longest sequence in a batch")
    return [window if kind == "sliding_attention" else None for kind in kinds]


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


class ModelRunner:
    def __init__(self, model: MultimodalLM) -> None:
        self.model = model
        self.store = KVCache()
        self.device = model.device
        self.windows = layer_windows(model.config.get_text_config())
        self.graphs: StepGraphs | None = None
        self.routing = routing_of(model.lm)

    def resize(self, blocks: int) -> None:
        if self.graphs:
            self.graphs.forget()  # They hold the store's addresses.
        self.store.resize(blocks)

    def forward(self, inputs: Sequence[SequenceInput]) -> Tensor:
        """The wanted logits, sequence by sequence, on the model's device. The store must already hold their blocks."""
        if self.graphs and not any(sequence.spans for sequence in inputs):
            tokens = [
                Token(sequence.ids[n], sequence.past_length + n, sequence.block_table)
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
        metadata = AttentionMetadata(self.store, [self._group(group) for group in groups])
        return self._logits(torch.cat(pieces, dim=1), metadata, self._scored_places(inputs, ordered))

    def fixed_step(self, ids: Tensor, group: Group) -> Tensor:
        """The logits after one token for each row of the group. Nothing in it reads a tensor on the host."""
        return self._logits(self.model.get_input_embeddings()(ids[None]), AttentionMetadata(self.store, [group]), 0)

    def _logits(self, embeddings: Tensor, metadata: AttentionMetadata, wanted: Tensor | int) -> Tensor:
        with sdpa_kernel(_WITHOUT_CUDNN) if self.device.type == "cuda" else contextlib.nullcontext():
            positions, options = metadata.positions[None], {"attention_metadata": metadata, "windows": self.windows}
            return self.model.run_lm(embeddings, positions, wanted, use_cache=False, **options).logits[0]

    def _scored_places(self, inputs: Sequence[SequenceInput], ordered: Sequence[SequenceInput]) -> Tensor:
        """In the flat row. With none wanted there is still one, since kernels take no empty input."""
        ends = dict(zip(ordered, itertools.accumulate(len(sequence.ids) for sequence in ordered), strict=True))
        places = [place for sequence in inputs for place in range(ends[sequence] - sequence.scored, ends[sequence])]
        return torch.tensor(places or [0], device=self.device)

    def _group(self, inputs: list[SequenceInput]) -> Group:
        length = inputs[-1].end
        width = blocks_for(length)
        tables = torch.tensor([(sequence.block_table + [0] * width)[:width] for sequence in inputs], device=self.device)
        positions = torch.tensor(
            [list(range(sequence.past_length, sequence.end)) for sequence in inputs], device=self.device
        )
        return Group(tables, positions, length, sees_all=inputs[0].past_length == length - 1)

    def _embed(self, ids: list[int], spans: Sequence[Span], past_length: int) -> Tensor:
        row = torch.tensor([ids], device=self.device)
        return self.model.prepare_inputs_labels_for_multimodal(row, [spans], past_length)[0]
