"""transformers' `generate`, one completion at a time. It runs any model."""

import threading
from collections.abc import Sequence

import torch
from torch import Tensor

from multi_token.inference.completion import Completion
from multi_token.inference.engine import Engine, sample_and_verify
from multi_token.inference.lora import routing_of
from multi_token.inputs.collation import pad_left
from multi_token.model import MultimodalLM


def complete(model: MultimodalLM, completion: Completion) -> None:
    """`generate` supplies the logits, while the completion picks the tokens."""

    def pick(_: Tensor, logits: Tensor) -> Tensor:
        if completion.cancelled:
            completion.abort()
        if not completion.finish_reason:  # On MPS transformers notices the end only a step later.
            sample_and_verify({completion: []}, logits)
        forced = torch.full_like(logits, -torch.inf)
        forced[0, completion.tokens[-1] if completion.tokens else 0] = 0
        return forced

    def done(ids: Tensor, _: Tensor, **__: object) -> Tensor:
        return torch.tensor([completion.finish_reason is not None], device=ids.device)

    if routing := routing_of(model.lm):
        routing.route([completion.checkpoint])
    options = {"max_new_tokens": completion.budget, "logits_processor": [pick], "stopping_criteria": [done]}
    model.generate(**pad_left([completion.prompt]), **options)  # type: ignore[arg-type]


class PlainEngine(Engine):
    name = "plain"
    _writer: threading.Thread | None = None

    def step(self) -> None:
        completion = self.waiting.popleft()
        try:
            if completion.cancelled:
                completion.abort()
            else:
                complete(self.model, completion)
        except Exception as error:
            completion.abort(error)

    def make_progress(self, awaited: Sequence[Completion]) -> bool:
        """A step writes a whole answer, so a reader gets its tokens as they come only if another thread takes it."""
        if self._writer is None or not self._writer.is_alive():
            self._writer = threading.Thread(target=self.take_step, args=(awaited,), name="generate")
            self._writer.start()
        return False
