"""The policy of continuous batching: who gets blocks, and which tokens and drafts each is fed. It touches no tensor."""

import itertools
from dataclasses import dataclass, field

from multi_token.inference.block_manager import Block, BlockManager, Keys, common_length
from multi_token.inference.completion import Completion

_LONGEST_KEY = 3
MOST_TOKENS = 16
# How often a guess is right after a match of 1, 2, 3 and more tokens, until an answer has shown otherwise.
_USUAL_ODDS, _USUAL_WEIGHT = (0.1, 0.3, 0.5, 0.8), 4
_CHUNK_WHEN_IDLE = 512  # With nobody decoding there is nobody to hold up.
_WORTH_WAITING_FOR = 64  # Tokens in common with a prompt that is being fed.
_LEAST_ODDS = 0.1


class Drafter:
    """Finds the latest place where the last tokens stood before, and guesses that the same follows.

    It scores its guess at every token, also when none was drafted, so drafts stop where they fail and start again
    where they would be right.
    """

    def __init__(self, prompt: Keys) -> None:
        self.keys, self.written = list(prompt), 0
        self._follower: dict[tuple[int | str, ...], int] = {}
        for size in range(1, _LONGEST_KEY + 1):
            runs = zip(*(prompt[start:] for start in range(size)), strict=False)
            self._follower.update(zip(runs, range(size, len(prompt)), strict=False))
        self._place = self._matched = 0
        self._right = [odds * _USUAL_WEIGHT for odds in _USUAL_ODDS]
        self._tried = [_USUAL_WEIGHT for _ in _USUAL_ODDS]

    def add(self, token: int) -> None:
        keys, sizes = self.keys, range(_LONGEST_KEY, 0, -1)
        is_right = self._matched and keys[self._place] == token
        if self._matched:
            self._tried[self._level(0)] += 1
            self._right[self._level(0)] += is_right
        self._follower.update((tuple(keys[-size:]), len(keys)) for size in sizes)
        keys.append(token)
        self.written += 1
        if is_right:
            self._place, self._matched = self._place + 1, self._matched + 1
        else:
            found = ((self._follower.get(tuple(keys[-size:])), size) for size in sizes)
            self._place, self._matched = next(((place, size) for place, size in found if place), (0, 0))

    def guess(self, least_odds: float) -> list[int]:
        """As many tokens as are all right with at least these odds."""
        draft, odds = [], 1.0
        source = self.keys[self._place : self._place + MOST_TOKENS] if self._matched else []
        for ahead, key in enumerate(itertools.takewhile(lambda key: isinstance(key, int), source)):
            odds *= self._right[self._level(ahead)] / self._tried[self._level(ahead)]
            if odds < least_odds:
                break
            draft.append(int(key))
        return draft

    def _level(self, ahead: int) -> int:
        is_all_quoted = self._matched >= self.written
        return min(self._matched + is_all_quoted + ahead, len(_USUAL_ODDS)) - 1


class Sequence:
    def __init__(self, completion: Completion, *, drafts: bool) -> None:
        self.completion = completion
        self.keys = completion.prefix_keys()
        self.drafter = Drafter(self.keys) if drafts else None
        self.block_table: list[Block] = []  # Empty while it waits for blocks.
        self.cached = 0  # Positions whose keys and values are in its blocks.
        self.unbroken: list[range] = []  # Stretches whose tokens see their later ones, and so are fed in one step.

    @property
    def is_decoding(self) -> bool:
        return bool(self.completion.tokens) and self.cached == len(self.keys) - 1

    def catch_up(self) -> None:
        """With the tokens that its answer has gained. The last of them has yet to be fed."""
        for token in self.completion.tokens[len(self.keys) - len(self.completion.prompt.ids) :]:
            self.keys.append(token)
            if self.drafter:
                self.drafter.add(token)
        self.cached = len(self.keys) - 1


@dataclass
class Step:
    ids: dict[Sequence, list[int]] = field(default_factory=dict)
    drafts: dict[Sequence, list[int]] = field(default_factory=dict)  # For each that is fed to its end. Fed after `ids`.
    copies: list[tuple[int, int]] = field(default_factory=list)  # Of blocks, to be made first.


class Scheduler:
    def __init__(self, blocks: BlockManager, *, prefill_chunk: int, token_cost: float) -> None:
        """`token_cost` is what one more token adds to the time of a step."""
        self.blocks, self.prefill_chunk, self.token_cost = blocks, prefill_chunk, token_cost
        self.running: list[Sequence] = []  # Oldest first.

    def schedule(self) -> Step:
        """One token and a draft for each decoding sequence, and a share of a chunk for each prompt."""
        step = Step()
        self._make_room_to_decode()
        self._start_waiting(step)
        decoding = [sequence for sequence in self.running if sequence.block_table and sequence.is_decoding]
        for sequence in decoding:
            step.ids[sequence] = sequence.completion.tokens[-1:]
            step.drafts[sequence] = self._draft(sequence, len(decoding))
        prefilling = [sequence for sequence in self.running if sequence.block_table and not sequence.is_decoding]
        budget = self.prefill_chunk if decoding else max(self.prefill_chunk, _CHUNK_WHEN_IDLE)
        # Equal shares, shortest first: a short prompt does not wait for a long one, and none starves.
        for index, sequence in enumerate(sorted(prefilling, key=lambda sequence: len(sequence.keys) - sequence.cached)):
            every = sequence.completion.prompt.ids + sequence.completion.tokens
            share = budget // (len(prefilling) - index)
            end = sequence.cached + max(1, share)
            end = next((stretch.stop for stretch in sequence.unbroken if end - 1 in stretch), end)
            step.ids[sequence] = ids = every[sequence.cached : end]
            budget -= len(ids)
            if sequence.cached + len(ids) == len(every):
                step.drafts[sequence] = []
        return step

    def end(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self._preempt(sequence)

    def _preempt(self, sequence: Sequence) -> None:
        self.blocks.release(sequence.block_table)
        sequence.cached = 0

    def _make_room_to_decode(self) -> None:
        """When blocks run out the newest sequence gives up its own, and is computed again later."""
        for sequence in self.running:
            while sequence.block_table and not self.blocks.extend(sequence.block_table, len(sequence.keys)):
                self._preempt(next(running for running in reversed(self.running) if running.block_table))

    def _start_waiting(self, step: Step) -> None:
        for sequence in self.running:
            if sequence.block_table or self._has_leader(sequence):
                continue
            if (claim := self.blocks.claim(sequence.keys)) is None:
                return  # Nobody overtakes it, or it might wait for ever.
            sequence.block_table, sequence.cached = claim.block_table, claim.cached
            step.copies += [claim.copy] if claim.copy else []
            if not sequence.completion.tokens:
                sequence.completion.cached_tokens = claim.cached

    def _has_leader(self, sequence: Sequence) -> bool:
        """Whether most of what another prompt has still to compute is its own start, which it can then share."""
        for other in self.running if self.blocks.max_idle else ():
            if other.block_table and not other.completion.tokens:
                gained = common_length(sequence.keys, other.keys) - other.cached
                is_twin = gained > 1 and sequence.keys == other.keys
                if is_twin or gained >= max(_WORTH_WAITING_FOR, (len(other.keys) - other.cached) / 2):
                    return True
        return False

    def _draft(self, sequence: Sequence, batch_size: int) -> list[int]:
        if sequence.drafter is None:
            return []
        completion = sequence.completion
        load = self.token_cost * batch_size
        # A drafted token pays if it is right more often than the share of a step's time that its tokens take.
        draft = sequence.drafter.guess(max(_LEAST_ODDS, load / (1 + load)))
        if constraint := completion.sampler.constraint:
            draft = max(constraint.forced()[:MOST_TOKENS], constraint.allowed_start(draft), key=len)
        draft = draft[: completion.budget - len(completion.tokens) - 1]
        return draft if self.blocks.extend(sequence.block_table, len(sequence.keys) + len(draft)) else []
