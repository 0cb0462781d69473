"""llama.cpp's C interface, through llama-cpp-python. No other module calls it."""

import ctypes
import functools
import logging
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from multi_token.errors import BackendError

logger = logging.getLogger(__name__)
BATCH_TOKENS = 512
_ERROR = 4  # Among ggml's levels.


@dataclass(frozen=True)
class Input:
    """The next positions of one sequence."""

    sequence: int
    start: int
    content: Sequence[int] | Tensor  # Token ids, or (positions, width) embeddings in float32.
    scored: Sequence[int] = ()  # Indices into the content, in order, after which logits are wanted.


@functools.cache
def _start() -> object:
    """Returns the logging callback, which must stay alive."""
    import llama_cpp

    @llama_cpp.llama_log_callback
    def log(level: int, text: bytes, _: object) -> None:
        logger.log(logging.WARNING if level == _ERROR else logging.DEBUG, text.decode(errors="replace").rstrip())

    llama_cpp.llama_log_set(log, None)
    llama_cpp.llama_backend_init()
    return log


class Weights:
    def __init__(self, file: Path, *, offloaded: bool) -> None:
        import llama_cpp

        _start()
        options = llama_cpp.llama_model_default_params()
        options.n_gpu_layers = -1 if offloaded else 0
        self.handle = llama_cpp.llama_model_load_from_file(bytes(file), options)
        if not self.handle:
            raise BackendError(f"llama.cpp cannot load {file}.")
        self.vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self.handle))
        weakref.finalize(self, llama_cpp.llama_model_free, self.handle).atexit = False


class Context:
    """Keys and values for several sequences, in one pool. For one thread at a time."""

    def __init__(self, weights: Weights, *, tokens: int, sequences: int) -> None:
        import llama_cpp

        self._library, self._weights = llama_cpp, weights
        options = llama_cpp.llama_context_default_params()
        options.n_ctx = max(tokens, sequences)
        options.n_seq_max = sequences
        options.kv_unified = True
        options.n_batch = options.n_ubatch = BATCH_TOKENS
        options.n_threads = options.n_threads_batch = torch.get_num_threads()
        self._handle = llama_cpp.llama_init_from_model(weights.handle, options)
        if not self._handle:
            raise BackendError(f"llama.cpp has no room for the keys and values of {tokens} tokens. See --kv_cache_mb.")
        self._memory = llama_cpp.llama_get_memory(self._handle)
        self._batch = llama_cpp.llama_batch_ext_init(self._handle)
        weakref.finalize(self, _free, self._handle, self._batch, weights).atexit = False

    def feed(self, inputs: Sequence[Input]) -> Tensor:
        """The wanted logits, in order. The inputs hold at most BATCH_TOKENS positions."""
        library, batch, wanted = self._library, self._batch, []
        library.llama_batch_ext_clear(batch)
        for sequence in inputs:
            places = [self._add(sequence.sequence, entry) for entry in sequence.content]
            for position, place in enumerate(places, sequence.start):
                library.llama_batch_ext_set_pos(batch, place, ctypes.byref(library.llama_pos(position)))
            wanted += [places[index] for index in sequence.scored]
        for place in wanted:
            library.llama_batch_ext_set_output_logits(batch, place, True)
        if status := library.llama_process(self._handle, library.LLAMA_PROCESS_TYPE_DECODE, batch):
            raise BackendError(f"llama.cpp could not take a step (status {status}).")
        logits = np.empty((len(wanted), self._weights.vocabulary), np.float32)
        for row, place in zip(logits, wanted, strict=True):
            ctypes.memmove(row.ctypes.data, library.llama_get_logits_ith(self._handle, place), row.nbytes)
        return torch.from_numpy(logits)

    def keep(self, sequence: int, length: int) -> None:
        """Drops the sequence's positions from `length` on."""
        self._library.llama_memory_seq_rm(self._memory, sequence, length, -1)

    def share(self, source: int, target: int, length: int) -> None:
        """Makes `target` the first positions of `source`, with no copy."""
        if source != target:
            self.keep(target, 0)
            self._library.llama_memory_seq_cp(self._memory, source, target, 0, length)
        self.keep(target, length)

    def _add(self, sequence: int, entry: int | Tensor) -> int:
        library = self._library
        if isinstance(entry, Tensor):
            row = library.llama_embd(ctypes.cast(entry.data_ptr(), ctypes.POINTER(ctypes.c_float)), 1, len(entry))
            place = library.llama_batch_ext_add_embd(self._batch, sequence, row)
        else:
            place = library.llama_batch_ext_add_token(self._batch, sequence, entry)
        if place < 0:
            raise BackendError(f"llama.cpp refused a position (status {place}).")
        return place


def _free(context: int, batch: int, _: Weights) -> None:
    import llama_cpp

    llama_cpp.llama_batch_ext_free(batch)
    llama_cpp.llama_free(context)
