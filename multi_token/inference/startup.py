"""Starts the fastest engine that gives the plain forward's logits."""

import logging

import torch

from multi_token import compat
from multi_token.errors import MultiTokenError, summary
from multi_token.inference import graphs, self_check
from multi_token.inference.attention import ATTENTION
from multi_token.inference.backends.batching import BatchingEngine
from multi_token.inference.backends.llama_cpp import LlamaCppEngine
from multi_token.inference.backends.plain import PlainEngine
from multi_token.inference.backends.vllm import VllmEngine
from multi_token.inference.engine import Engine
from multi_token.inference.runner import Runner
from multi_token.inference.view import cut_indirections, view_of
from multi_token.loading import devices, kernels
from multi_token.loading.builder import DescribedModel
from multi_token.loading.llama_cpp.model import GgufLM
from multi_token.modalities.pretrained import quiet_library
from multi_token.model import MultimodalLM
from multi_token.settings.serving import EngineSettings

logger = logging.getLogger(__name__)


def create_engine(model: MultimodalLM, settings: EngineSettings) -> Engine:
    """The model is left as it is. The engine keeps alive only those of its weights that it still needs."""
    if isinstance(model.lm, GgufLM):
        return LlamaCppEngine(view_of(model), settings)
    if settings.vllm_url:
        description = model.describe() if isinstance(model, DescribedModel) else None
        if description and description.adapter and not model.has_adapter:
            raise MultiTokenError("With vllm_url, give the checkpoint's folder, or load it with merge_adapter=False.")
        is_tuned = description and (description.adapter or description.weights_folder or description.lm_changed)
        return VllmEngine(view_of(model), settings, has_own_weights=bool(is_tuned))
    if settings.plain:
        return PlainEngine(view_of(model))
    try:
        runner = _checked_runner(view_of(model))
    except Exception as reason:
        logger.debug("The batching engine raised.", exc_info=reason)
        logger.warning("The batching engine cannot run this model: %s. Falling back to generate.", summary(reason))
        return PlainEngine(view_of(model))
    return BatchingEngine(runner, settings)


@torch.inference_mode()
def _checked_runner(view: MultimodalLM) -> Runner:
    view.lm = lm = view.stock_lm  # An adapter sits inside its layers, so peft's wrapper would only cost time.
    runner, tolerance = Runner(view), _tolerance(view)
    if view.dtype == torch.float32 and view.device.type == "cpu" and not getattr(lm, "is_quantized", False):
        # Packed weights are a second copy, for as long as the model lives.
        kernels.accelerate(lm, pack_weights=lm.get_memory_footprint() * 1.2 < devices.free_memory(view.device))
    check = self_check.SelfCheck(view)
    with quiet_library():
        lm.set_attn_implementation(ATTENTION)
    if compat.attention_name(lm) != ATTENTION:
        raise NotImplementedError("it has attention code of its own")
    cut_indirections([*check.layers, *check.attentions])
    runner.resize(self_check.BLOCKS)
    _enforce(check.error(runner), tolerance)
    if (record := graphs.recorder_for(view.device)) and _can_be_recorded(view) and not runner.routing:
        try:
            _turn_graphs_on(runner, record, check, tolerance)
        except Exception as reason:
            logger.warning("Decoding goes on without CUDA graphs: %s.", summary(reason))
            runner.graphs = None
    return runner


def _turn_graphs_on(runner: Runner, record: graphs.Recorder, check: self_check.SelfCheck, tolerance: float) -> None:
    """The fixed step is checked as it runs unrecorded, and its replays, on other inputs too, against that."""
    runner.graphs = graphs.StepGraphs(runner.fixed_step, lambda step: step, runner.device)
    _enforce(check.error(runner), tolerance)
    expected = check.all_logits(runner)
    runner.graphs = graphs.StepGraphs(runner.fixed_step, record, runner.device)
    replayed = check.all_logits(runner)
    if runner.graphs.failed:
        runner.graphs = None
    else:
        _enforce(float((replayed - expected).std() / expected.std()), tolerance)


def _can_be_recorded(view: MultimodalLM) -> bool:
    """A mixture asks the host which experts to run, and so does bitsandbytes for its 8-bit outliers."""
    is_mixture = any(name.endswith("experts") for name, _ in view.lm.named_modules())
    on_one_device = len({weight.device for weight in view.lm.parameters()}) == 1
    return on_one_device and not is_mixture and not getattr(view.lm, "is_loaded_in_8bit", False)


def _tolerance(view: MultimodalLM) -> float:
    """What rounding alone can do inside one layer."""
    if getattr(view.lm, "is_loaded_in_8bit", False):  # bitsandbytes picks its outliers from the whole batch.
        return 0.06
    if view.dtype != torch.float32 or getattr(view.lm, "is_quantized", False):
        return 0.025
    return 0.008 if kernels.rounds_activations(view.lm) else 0.001


def _enforce(error: float, tolerance: float) -> None:
    if not error <= tolerance:
        raise ArithmeticError(f"its results differ from the plain forward's by {error:.2%}")
