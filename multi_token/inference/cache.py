"""The memory behind the blocks of keys and values."""

from typing import Literal

from torch import Tensor

from multi_token.inference.block_manager import BLOCK_SIZE
from multi_token.inference.paged_attention import FLASH_BLOCK_SIZE


class KVCache:
    """For each layer a row for every place of every block, with each head's key and value."""

    def __init__(self, reads_in_place: Literal["cpu", "cuda"] | None = None) -> None:
        """Without a kernel that reads in place, each step gathers a sequence's rows."""
        self.reads_in_place = reads_in_place
        self.block_size = FLASH_BLOCK_SIZE if reads_in_place == "cuda" else BLOCK_SIZE
        self.layers: dict[int, Tensor] = {}
        self.blocks = 0

    @property
    def nbytes(self) -> int:
        return sum(rows.nbytes for rows in self.layers.values())

    def bytes_per_block(self) -> int:
        return self.block_size * sum(rows.shape[1] * rows.element_size() for rows in self.layers.values())

    def resize(self, blocks: int) -> None:
        """One layer at a time, so that the KV cache is never in memory twice."""
        self.blocks = min(self.blocks, blocks)
        kept = self.blocks * self.block_size
        for index, old in self.layers.items():
            new = old.new_empty(blocks * self.block_size, old.shape[1])
            new[:kept] = old[:kept]
            self.layers[index] = new
        self.blocks = blocks  # Only now, in case memory ran out.

    def write(self, layer: int, places: Tensor, rows: Tensor) -> None:
        if layer not in self.layers:
            self.layers[layer] = rows.new_empty(self.blocks * self.block_size, rows.shape[1])
        self.layers[layer].index_copy_(0, places, rows)

    def read(self, layer: int, places: Tensor) -> Tensor:
        return self.layers[layer].index_select(0, places)

    def copy_block(self, source: int, target: int) -> None:
        for rows in self.layers.values():
            blocks = rows.unflatten(0, (-1, self.block_size))
            blocks[target] = blocks[source]
