"""Counts who uses each block of keys and values, and finds those that a prompt can share. It touches no tensor."""

import bisect
import heapq
from collections.abc import Sequence
from dataclasses import dataclass, field

BLOCK_SIZE = 16
Keys = Sequence[int | str]  # What each position holds, from position 0.


@dataclass(eq=False)
class Block:
    """Once published it is a node of a tree, in which the path from the root spells out a prefix."""

    index: int
    users: int = 1
    keys: Keys = ()
    parent: "Block | None" = None
    children: list["Block"] = field(default_factory=list)  # In the order of `_order`.


@dataclass(frozen=True)
class Claim:
    block_table: list[Block]
    cached: int  # Positions that need not be computed.
    copy: tuple[int, int] | None  # A block that agrees only in part must first be copied, from and to these indices.


def blocks_for(tokens: int, block_size: int) -> int:
    return -(-tokens // block_size)


def common_length(first: Keys, second: Keys) -> int:
    low, high = 0, min(len(first), len(second))
    while low < high:  # Bisects, so that the comparing is done in C.
        middle = (low + high + 1) // 2
        low, high = (middle, high) if first[low:middle] == second[low:middle] else (low, middle - 1)
    return low


class BlockManager:
    """Belongs to one engine, and so to one state of the weights."""

    def __init__(self, capacity: int, max_idle: int, block_size: int = BLOCK_SIZE) -> None:
        """`max_idle` blocks that nobody uses are kept for later prompts. With 0, nothing is ever shared."""
        self.capacity, self.max_idle, self.size = capacity, max_idle, block_size
        self.extent = 0  # No block has had a higher index.
        self._root = Block(-1)
        self._free: list[int] = []
        self._idle: dict[Block, None] = {}  # Longest unused first, and so children before their parents.

    @property
    def in_use(self) -> int:
        return self.extent - len(self._free) - len(self._idle)

    def claim(self, keys: Keys) -> Claim | None:
        """Blocks for all of `keys`, if there are enough. The last position is never cached: its logits are wanted."""
        block_table: list[Block] = []
        while True:
            start = len(block_table) * self.size
            wanted = keys[start : min(start + self.size, len(keys) - 1)]
            nearest, agreeing = _nearest_child(block_table[-1] if block_table else self._root, wanted)
            if agreeing < self.size:
                break
            block_table.append(nearest)
        shared = sum(block.users > 0 for block in block_table)
        if self.in_use + blocks_for(len(keys), self.size) - shared > self.capacity:
            return None
        for block in block_table:
            block.users += 1
            self._idle.pop(block, None)
        self.extend(block_table, len(keys))
        return Claim(
            block_table, start + agreeing, (nearest.index, block_table[start // self.size].index) if agreeing else None
        )

    def extend(self, block_table: list[Block], tokens: int) -> bool:
        """Makes room for so many tokens, or else changes nothing."""
        missing = blocks_for(tokens, self.size) - len(block_table)
        if self.in_use + missing > self.capacity:
            return False
        block_table += [self._allocate() for _ in range(missing)]
        return True

    def publish(self, block_table: list[Block], keys: Keys, length: int) -> None:
        """Offers the first `length` positions to other sequences. A block that one of them has too is given up."""
        end = first = blocks_for(length, self.size) if self.max_idle else 0
        while first and len(block_table[first - 1].keys) < self.size:
            first -= 1
        for place in range(first, end):
            block = block_table[place]
            parent = block_table[place - 1] if place else self._root
            block_keys = keys[place * self.size : min((place + 1) * self.size, length)]
            twin, agreeing = _nearest_child(parent, block_keys)
            if agreeing == self.size:
                twin.users += 1
                self._idle.pop(twin, None)
                self._discard(block)
                block_table[place] = twin
            elif agreeing < len(block_keys):
                _detach(block)
                block.keys, block.parent = block_keys, parent
                bisect.insort(parent.children, block, key=_order)

    def release(self, block_table: list[Block]) -> None:
        while block_table:
            block = block_table.pop()
            block.users -= 1
            if block.parent is None:
                self._discard(block)
            elif not block.users:
                self._idle[block] = None
        while len(self._idle) > self.max_idle:
            self._discard(next(iter(self._idle)))

    def _allocate(self) -> Block:
        if not self._free and self.extent == self.capacity:
            self._discard(next(iter(self._idle)))
        if self._free:
            return Block(heapq.heappop(self._free))
        self.extent += 1
        return Block(self.extent - 1)

    def _discard(self, block: Block) -> None:
        _detach(block)
        self._idle.pop(block, None)
        heapq.heappush(self._free, block.index)


def _spelled(keys: Keys) -> list[str]:
    return list(map(repr, keys))  # Tokens and media have no order of their own.


def _order(block: Block) -> list[str]:
    return _spelled(block.keys)


def _detach(block: Block) -> None:
    if block.parent:
        siblings = block.parent.children
        del siblings[siblings.index(block, bisect.bisect_left(siblings, _order(block), key=_order))]


def _nearest_child(parent: Block, keys: Keys) -> tuple[Block, int]:
    """The child that agrees longest with `keys`, and how far. It is one of their two neighbours in the order."""
    place = bisect.bisect_left(parent.children, _spelled(keys), key=_order)
    scored = ((child, common_length(child.keys, keys)) for child in parent.children[max(place - 1, 0) : place + 1])
    return max(scored, key=lambda pair: pair[1], default=(parent, 0))
