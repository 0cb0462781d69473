"""The memory behind the blocks of keys and values."""

import torch
from torch import Tensor

from multi_token.inference.block_manager import BLOCK_SIZE


class KVCache:
    """For each layer a row for every place of every block, with each head's key and value."""

    def __init__(self) -> None:
        self.layers: dict[int, Tensor] = {}
        self.blocks = 0
        self._workspace = torch.empty(0)

    @property
    def nbytes(self) -> int:
        return sum(rows.nbytes for rows in (*self.layers.values(), self._workspace))

    def bytes_per_block(self) -> int:
        return BLOCK_SIZE * sum(rows.shape[1] * rows.element_size() for rows in self.layers.values())

    def resize(self, blocks: int) -> None:
        """One layer at a time, so that the store is never in memory twice."""
        self.blocks = min(self.blocks, blocks)
        self._workspace = torch.empty(0)
        kept = self.blocks * BLOCK_SIZE
        for index, old in self.layers.items():
            new = old.new_empty(blocks * BLOCK_SIZE, old.shape[1])
            new[:kept] = old[:kept]
            self.layers[index] = new
        self.blocks = blocks  # Only now, in case memory ran out.

    def write(self, layer: int, places: Tensor, rows: Tensor) -> None:
        if layer not in self.layers:
            self.layers[layer] = rows.new_empty(self.blocks * BLOCK_SIZE, rows.shape[1])
        self.layers[layer].index_copy_(0, places, rows)

    def read(self, layer: int, places: Tensor) -> Tensor:
        """Good until the next call. On a CPU fresh memory would cost more than the copying does."""
        rows = self.layers[layer]
        if not rows.is_cpu:
            return rows.index_select(0, places)
        count, width = places.shape[0], rows.shape[1]
        if self._workspace.numel() < count * width or self._workspace.dtype != rows.dtype:
            self._workspace = rows.new_empty((count + count // 8) * width)
        return torch.index_select(rows, 0, places, out=self._workspace.as_strided((count, width), (width, 1)))

    def copy_block(self, source: int, target: int) -> None:
        for rows in self.layers.values():
            blocks = rows.unflatten(0, (-1, BLOCK_SIZE))
            blocks[target] = blocks[source]
