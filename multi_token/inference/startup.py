"""Starts the fastest engine that gives the plain forward's logits, on a copy that shares the model's weights."""

import contextlib
import copy
import functools
import inspect
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.modeling_layers import GradientCheckpointingLayer

from multi_token import compat
from multi_token.backbone import text_model_of
from multi_token.digests import quick_checksum
from multi_token.errors import MultiTokenError, summary
from multi_token.inference import fused_layer, model_runner
from multi_token.inference.attention import ATTENTION
from multi_token.inference.backends.batching import BatchingEngine
from multi_token.inference.backends.plain import PlainEngine
from multi_token.inference.backends.vllm import VllmEngine
from multi_token.inference.engine import Engine
from multi_token.inference.model_runner import ModelRunner, SequenceInput, group_inputs
from multi_token.inference.recurrent import RecurrentState, find_mixers
from multi_token.inputs.prompt import Span
from multi_token.loading import kernels
from multi_token.loading.builder import DescribedModel
from multi_token.loading.native import needs_more_than_embeddings
from multi_token.modalities.pretrained import quiet_library
from multi_token.model import MultimodalLM
from multi_token.settings.serving import EngineSettings

logger = logging.getLogger(__name__)
_TEXT = "The quick brown fox jumps over the lazy dog, and then it counts from one to ten before it runs home again."
_LENGTHS = (19, 9)
_TABLES = ([2, 0], [1])  # The first crosses into another block.
# For each step, the tokens of each probe: chunks, a chunk beside a single token, and singles.
_STEPS = ((12, 0), (4, 3), (1, 3), (1, 1), (1, 1), (0, 1))
BLOCKS = 3


def create_engine(model: MultimodalLM, settings: EngineSettings) -> Engine:
    """The model is left as it is. The engine keeps alive only those of its weights that it still needs."""
    if hasattr(model.lm, "create_engine"):  # It is no torch model, and brings its own.
        return model.lm.create_engine(inference_copy(model), settings)
    if settings.vllm_url:
        if reason := needs_more_than_embeddings(model.config, model.processor):
            raise MultiTokenError(
                f"vllm_url takes only embeddings, and {reason}. Export it with --format transformers."
            )
        description = model.describe() if isinstance(model, DescribedModel) else None
        if description and description.adapter and not model.has_adapter:
            raise MultiTokenError("With vllm_url, give the checkpoint's folder, or load it with merge_adapter=False.")
        is_tuned = description and (description.adapter or description.weights_folder or description.lm_changed)
        return VllmEngine(inference_copy(model), settings, has_own_weights=bool(is_tuned))
    if settings.plain:
        return PlainEngine(inference_copy(model))
    if not (reason := model_runner.why_unsupported(model)):
        try:
            runner = _checked_runner(inference_copy(model))
        except Exception as error:  # The stock code of an untried family may raise anything.
            logger.debug("The batching engine raised.", exc_info=error)
            reason = summary(error)
        else:
            return BatchingEngine(runner, settings)
    logger.warning("The batching engine cannot run this model: %s. Falling back to generate.", reason)
    return PlainEngine(inference_copy(model))


@torch.inference_mode()
def _checked_runner(model: MultimodalLM) -> ModelRunner:
    model.lm = lm = model.stock_lm  # An adapter sits inside its layers, so peft's wrapper would only cost time.
    runner, tolerance = ModelRunner(model), _tolerance(model)
    if model.dtype == torch.float32 and model.device.type == "cpu" and not getattr(lm, "is_quantized", False):
        kernels.accelerate(lm)
    check = SelfCheck(model)
    with quiet_library():
        lm.set_attn_implementation(ATTENTION)
    if compat.attention_name(lm) != ATTENTION:
        raise NotImplementedError("it has attention code of its own")
    cut_indirections([*check.layers, *check.attentions])
    if runner.mixers:
        runner.mixers.take_over(check.mixers)
    runner.resize(BLOCKS)
    if runner.kv_cache.reads_in_place == "cuda":
        try:
            _enforce(check.error(runner), tolerance)
        except Exception as reason:
            logger.warning("Attention goes on without FlashAttention's paged kernel: %s.", summary(reason))
            runner.kv_cache.reads_in_place = None
    _enforce(check.error(runner), tolerance)
    if runner.kv_cache.reads_in_place == "cpu":
        _fuse_layers(runner, check, tolerance)
    if (
        (record := model_runner.recorder_for(model.device))
        and _can_be_recorded(model)
        and not (runner.routing or runner.mixers)
    ):
        try:
            _turn_graphs_on(runner, record, check, tolerance)
        except Exception as reason:
            logger.warning("Decoding goes on without CUDA graphs: %s.", summary(reason))
            runner.graphs = None
    return runner


def _fuse_layers(runner: ModelRunner, check: "SelfCheck", tolerance: float) -> None:
    expected = check.all_logits(runner)
    for layer in check.layers:
        fused_layer.fuse(layer)
    if (
        not (check.all_logits(runner) - expected).std() <= tolerance * expected.std()
    ):  # Such as with another activation.
        for layer in check.layers:
            fused_layer.unfuse(layer)


def _turn_graphs_on(runner: ModelRunner, record: model_runner.Recorder, check: "SelfCheck", tolerance: float) -> None:
    """The fixed step is checked as it runs unrecorded, and its replays, on other inputs too, against that."""
    runner.graphs = model_runner.StepGraphs(
        runner.fixed_step, lambda step: step, runner.device, runner.kv_cache.block_size
    )
    _enforce(check.error(runner), tolerance)
    expected = check.all_logits(runner)
    runner.graphs = model_runner.StepGraphs(runner.fixed_step, record, runner.device, runner.kv_cache.block_size)
    replayed = check.all_logits(runner)
    if runner.graphs.failed:
        runner.graphs = None
    else:
        _enforce(float((replayed - expected).std() / expected.std()), tolerance)


def _can_be_recorded(model: MultimodalLM) -> bool:
    """A mixture asks the host which experts to run, and so does bitsandbytes for its 8-bit outliers."""
    is_mixture = any(name.endswith("experts") for name, _ in model.lm.named_modules())
    on_one_device = len({weight.device for weight in model.lm.parameters()}) == 1
    return on_one_device and not is_mixture and not getattr(model.lm, "is_loaded_in_8bit", False)


def _tolerance(model: MultimodalLM) -> float:
    """What rounding alone can do inside one layer."""
    if getattr(model.lm, "is_loaded_in_8bit", False):  # bitsandbytes picks its outliers from the whole batch.
        return 0.06
    if model.dtype != torch.float32 or getattr(model.lm, "is_quantized", False):
        return 0.025
    return 0.001


def _enforce(error: float, tolerance: float) -> None:
    if not error <= tolerance:
        raise ArithmeticError(f"its results differ from the plain forward's by {error:.2%}")


def inference_copy(model: MultimodalLM) -> MultimodalLM:
    """The same weights in evaluation mode, under modules and a configuration that may be changed freely."""
    lm = _copy_structure(model.lm, {})
    return MultimodalLM(lm, model.named_projectors(), model.processor)


def _copy_structure(module: nn.Module, configs: dict[int, object]) -> nn.Module:
    children = dict(module.named_children())
    if not children and next(module.parameters(), None) is not None:
        return module  # A layer of weights. Quantised ones keep state beside them, which must not be split.
    twin = compat.shallow_copy(module)
    twin.training = False
    if isinstance(config := vars(module).get("config"), PreTrainedConfig):
        vars(twin)["config"] = copy.deepcopy(config, configs)
    for name, child in children.items():
        compat.replace_child(twin, name, _copy_structure(child, configs))
    return twin


def cut_indirections(layers: Iterable[nn.Module]) -> None:
    """The layers no longer change, so children are found directly, and `forward` loses its decorators."""
    for layer in layers:
        vars(layer).update(layer.named_children())
        vars(layer).setdefault("forward", inspect.unwrap(type(layer).forward).__get__(layer))


def state_of(model: MultimodalLM) -> object:
    """Differs once an inference copy, with its caches, would no longer answer as the model does."""
    adapters = [
        (layer.disable_adapters, layer.merged, *layer.active_adapters, *getattr(layer, "scaling", {}).values())
        for layer in model.lm.modules()
        if isinstance(layer, BaseTunerLayer)
    ]
    frozen = [encoder for encoder in model.processor.encoders.values() if encoder.tuning and not encoder.learns]
    tuned = [weight for encoder in frozen for weight in encoder.all_networks().parameters()]
    return (
        id(model.lm),
        model.processor,
        model.processor.context,
        adapters,
        quick_checksum([*model.parameters(), *tuned]),
    )


class SelfCheck:
    def __init__(self, model: MultimodalLM) -> None:
        """Runs the plain forward, so make it before the attention is replaced."""
        ids = model.processor.prompt_builder.tokenizer.encode(_TEXT) * sum(_LENGTHS)
        self.probes = ids[: _LENGTHS[0]], ids[3 : 3 + _LENGTHS[1]]
        modules = list(text_model_of(model.lm).modules())
        self.layers = [module for module in modules if isinstance(module, GradientCheckpointingLayer)]
        self.attentions = [module for module in modules if type(module).__name__.endswith("Attention")]
        self.mixers = find_mixers(model.lm)
        self.spans: tuple[list[Span], ...] = (model.project([model.processor.trial_spans()])[0], [])
        seen: defaultdict[nn.Module, list[Tensor]] = defaultdict(list)
        with self._watching(
            lambda layer, states: seen[layer].append(states), lambda layer, states: seen[layer].append(states)
        ):
            logits = [
                model(torch.tensor([probe], device=model.device), spans=[spans], use_cache=False).logits[0]
                for probe, spans in zip(self.probes, self.spans, strict=True)
            ]
        self.logits = torch.cat(logits)
        self.states = {module: torch.cat(parts) for module, parts in seen.items()}

    def error(self, runner: ModelRunner) -> float:
        """The relative error of the layer that is furthest off."""
        errors: defaultdict[object, list[Tensor]] = defaultdict(list)
        for inputs in self._steps():
            ordered = inputs if runner.graphs else [sequence for group in group_inputs(inputs) for sequence in group]
            rows = torch.tensor([row for sequence in ordered for row in _rows_of(sequence)])

            def compare(module: nn.Module, states: Tensor, rows: Tensor = rows) -> None:
                errors[module].append(_relative(states[: len(rows)], self.states[module][rows]))

            def replace(layer: nn.Module, states: Tensor, rows: Tensor = rows) -> Tensor:
                if layer is self.layers[0]:
                    compare(layer, states)
                padded = rows[torch.arange(len(states)).clamp(max=len(rows) - 1)]  # As a fixed step pads.
                return self.states[layer][padded].to(states.device)

            with self._watching(replace, compare):
                logits = runner.forward(inputs).float()
            expected = self.logits[[_rows_of(sequence)[-1] for sequence in inputs]].float()
            # A shift of all logits changes nothing. They come a whole layer after the last input that was replaced.
            errors["logits"].append(_relative(logits - logits.mean(-1, True), expected - expected.mean(-1, True)) / 4)
        return float(torch.stack([torch.cat(parts).square().mean().sqrt().cpu() for parts in errors.values()]).max())

    def all_logits(self, runner: ModelRunner) -> Tensor:
        return torch.cat([runner.forward(inputs).float() for inputs in self._steps()])

    def _steps(self) -> Iterator[list[SequenceInput]]:
        cached, states = [0, 0], [RecurrentState(), RecurrentState()]
        for counts in _STEPS:
            yield [
                SequenceInput(
                    _TABLES[n],
                    cached[n],
                    self.probes[n][cached[n] : cached[n] + counts[n]],
                    () if cached[n] else self.spans[n],  # They lie within the first chunk.
                    shift=sum(span.get("shift", 0) for span in self.spans[n] if cached[n]),
                    state=states[n],
                )
                for n in (0, 1)
                if counts[n]
            ]
            cached = [cached[n] + counts[n] for n in (0, 1)]

    @contextlib.contextmanager
    def _watching(
        self, on_input: Callable[[nn.Module, Tensor], Tensor | None], on_output: Callable[[nn.Module, Tensor], None]
    ) -> Iterator[None]:
        """Shows each layer's input, which may be replaced, and each attention's output, with the tokens first."""
        with contextlib.ExitStack() as hooks:
            for layer in self.layers:
                hooks.enter_context(layer.register_forward_pre_hook(functools.partial(_before, on_input)))
            for attention in (*self.attentions, *self.mixers):
                hooks.enter_context(attention.register_forward_hook(functools.partial(_after, on_output)))
            yield


def _before(
    on_input: Callable[[nn.Module, Tensor], Tensor | None], layer: nn.Module, inputs: tuple[Tensor, ...]
) -> tuple[Tensor, ...] | None:
    replaced = on_input(layer, inputs[0].movedim(-2, 0))
    return None if replaced is None else (replaced.movedim(0, -2), *inputs[1:])


def _after(
    on_output: Callable[[nn.Module, Tensor], None], layer: nn.Module, _: object, output: Tensor | tuple[Tensor, ...]
) -> None:
    on_output(layer, (output if isinstance(output, Tensor) else output[0]).movedim(-2, 0))


def _rows_of(sequence: SequenceInput) -> list[int]:
    """In the plain forward's states, where the second probe follows the first."""
    first = 0 if sequence.block_table == _TABLES[0] else _LENGTHS[0]
    return list(range(first + sequence.past_length, first + sequence.end))


def _relative(found: Tensor, expected: Tensor) -> Tensor:
    found, expected = found.float().flatten(1), expected.to(found.device).float().flatten(1)
    return (found - expected).norm(dim=-1) / (expected.norm(dim=-1) + 1e-20)
