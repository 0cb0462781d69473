"""Has a model that is being trained write answers, with the weights of the moment."""

import functools
from collections.abc import Sequence

import torch
from accelerate.utils import gather_object
from torch import Tensor, nn
from transformers import DynamicCache, TrainingArguments

from multi_token.inference.completion import Completion
from multi_token.inference.engine import sample_and_verify
from multi_token.inference.frontend import EngineFrontend
from multi_token.inference.sampler import Sampler
from multi_token.inputs.collation import pad_left
from multi_token.inputs.prompt import Prompt
from multi_token.model import MultimodalLM
from multi_token.settings.sampling import SamplingOptions
from multi_token.settings.serving import EngineSettings
from multi_token.training.distributed import is_sharded

_AT_ONCE = 128


class Answerer:
    """`wrapped` is the model as the training engine calls it. If that is sharded, every rank must ask as often."""

    def __init__(self, model: MultimodalLM, wrapped: nn.Module, arguments: TrainingArguments) -> None:
        self.model, self.wrapped, self.arguments = model, wrapped, arguments

    def stop_training(self) -> None:
        self.wrapped.eval()
        self.model.training = True  # The wrapper alone, so that every rank still calls every projector.

    @functools.cached_property
    def _frontend(self) -> EngineFrontend:
        """Its engine reads the model's own weights, and so need not be started again after a step."""
        return EngineFrontend(self.model, EngineSettings.parse({"max_batch_size": _AT_ONCE}))

    @torch.no_grad()
    def __call__(
        self, prompts: Sequence[Prompt], options: Sequence[Sequence[SamplingOptions]]
    ) -> list[list[Completion]]:
        """An answer for each of a prompt's options. They share its media and its prefill."""
        self.stop_training()
        processor, sharded = self.model.processor, is_sharded(self.arguments)
        with torch.random.fork_rng(devices=[]):
            ready = prompts if sharded else [self._frontend.projected(prompt) for prompt in prompts]
            context = processor.context if sharded else self._frontend.processor.context
            groups = [
                [
                    Completion(prompt, Sampler(sampling), processor.prompt_builder, context=context)
                    for sampling in prompt_options
                ]
                for prompt, prompt_options in zip(ready, options, strict=True)
            ]
            completions = [completion for group in groups for completion in group]
            if sharded:
                self._decode_in_lock_step(completions)
            else:
                self._frontend.engine.run(completions, at_once=_AT_ONCE)
                self._frontend.engine.forget()  # Its keys and values are those of these weights.
        return groups

    def _decode_in_lock_step(self, completions: list[Completion]) -> None:
        """Until those of every rank have ended, since each forward pass needs them all."""
        batch = pad_left([completion.prompt for completion in completions]).to(self.arguments.device)
        ids = batch["input_ids"]
        mask = batch["attention_mask"]
        spans = batch["spans"]
        assert isinstance(ids, Tensor) and isinstance(mask, Tensor)
        cache = DynamicCache(config=self.model.config)
        while any(gather_object([not completion.finish_reason for completion in completions])):
            positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
            output = self.wrapped(ids, mask, positions, spans=spans, cache=cache, use_cache=True, logits_to_keep=1)
            if running := [index for index, completion in enumerate(completions) if not completion.finish_reason]:
                sample_and_verify({completions[index]: [] for index in running}, output.logits[running, -1])
            ids = ids.new_tensor([completion.tokens[-1:] or [0] for completion in completions])
            mask = torch.cat([mask, torch.ones_like(ids)], 1)
        if errors := [completion.error for completion in completions if completion.error]:
            raise errors[0]
