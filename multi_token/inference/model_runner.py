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
from multi_token.inference.attention import Group, StepPlan
from multi_token.inference.block_manager import BLOCK_SIZE, blocks_for
from multi_token.inference.cache import KeyValueStore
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
    table: list[int]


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
        values = torch.tensor([[token.id, token.position, *(token.table + [0] * blocks)[:blocks]] for token in padded])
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
class Feed:
    """Tokens for one sequence. Its cached count is all the state that the splice needs."""

    table: list[int]  # Its blocks.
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


def group_feeds(feeds: Sequence[Feed]) -> list[list[Feed]]:
    """In the order of the flat row: single tokens of similar lengths together, and then each chunk alone."""
    groups: list[list[Feed]] = []
    for feed in sorted((feed for feed in feeds if len(feed.ids) == 1), key=lambda feed: feed.end):
        if not groups or feed.end > 1.5 * groups[-1][0].end + 32 or feed.end * len(groups[-1]) > _GROUP_TOKENS:
            groups.append([])
        groups[-1].append(feed)
    return groups + [[feed] for feed in feeds if len(feed.ids) > 1]


class Runner:
    def __init__(self, model: MultimodalLM) -> None:
        self.model = model
        self.store = KeyValueStore()
        self.device = model.device
        self.windows = layer_windows(model.config.get_text_config())
        self.graphs: StepGraphs | None = None
        self.routing = routing_of(model.lm)

    def resize(self, blocks: int) -> None:
        if self.graphs:
            self.graphs.forget()  # They hold the store's addresses.
        self.store.resize(blocks)

    def forward(self, feeds: Sequence[Feed]) -> Tensor:
        """The wanted logits, feed by feed, on the model's device. The store must already hold their blocks."""
        if self.graphs and not any(feed.spans for feed in feeds):
            tokens = [
                Token(feed.ids[n], feed.past_length + n, feed.table) for feed in feeds for n in range(len(feed.ids))
            ]
            if (logits := self.graphs.run(tokens)) is not None:
                return logits[self._scored_places(feeds, feeds)]
        groups = group_feeds(feeds)
        ordered = [feed for group in groups for feed in group]
        pieces = []
        for has_media, run in itertools.groupby(ordered, lambda feed: bool(feed.spans)):
            if has_media:
                pieces += [self._embed(feed.ids, feed.spans, feed.past_length) for feed in run]
            else:
                pieces.append(self._embed([token for feed in run for token in feed.ids], (), 0))
        if self.routing:
            self.routing.route([feed.checkpoint for feed in ordered for _ in feed.ids])
        plan = StepPlan(self.store, [self._group(group) for group in groups])
        return self._logits(torch.cat(pieces, dim=1), plan, self._scored_places(feeds, ordered))

    def fixed_step(self, ids: Tensor, group: Group) -> Tensor:
        """The logits after one token for each row of the group. Nothing in it reads a tensor on the host."""
        return self._logits(self.model.get_input_embeddings()(ids[None]), StepPlan(self.store, [group]), 0)

    def _logits(self, embeddings: Tensor, plan: StepPlan, wanted: Tensor | int) -> Tensor:
        with sdpa_kernel(_WITHOUT_CUDNN) if self.device.type == "cuda" else contextlib.nullcontext():
            return self.model.lm(
                inputs_embeds=embeddings,
                position_ids=plan.positions[None],
                use_cache=False,
                logits_to_keep=wanted,
                step_plan=plan,
                windows=self.windows,
            ).logits[0]

    def _scored_places(self, feeds: Sequence[Feed], ordered: Sequence[Feed]) -> Tensor:
        """In the flat row. With none wanted there is still one, since kernels take no empty input."""
        ends = dict(zip(ordered, itertools.accumulate(len(feed.ids) for feed in ordered), strict=True))
        places = [place for feed in feeds for place in range(ends[feed] - feed.scored, ends[feed])]
        return torch.tensor(places or [0], device=self.device)

    def _group(self, feeds: list[Feed]) -> Group:
        length = feeds[-1].end
        width = blocks_for(length)
        tables = torch.tensor([(feed.table + [0] * width)[:width] for feed in feeds], device=self.device)
        positions = torch.tensor([list(range(feed.past_length, feed.end)) for feed in feeds], device=self.device)
        return Group(tables, positions, length, sees_all=feeds[0].past_length == length - 1)

    def _embed(self, ids: list[int], spans: Sequence[Span], past_length: int) -> Tensor:
        row = torch.tensor([ids], device=self.device)
        return self.model.prepare_inputs_labels_for_multimodal(row, [spans], past_length)[0]
