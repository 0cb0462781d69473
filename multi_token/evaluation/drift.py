"""How far a model's answers to plain text have moved from those of its base."""

import logging
from dataclasses import replace

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper
from torch.nn import functional
from transformers import PreTrainedModel

from multi_token.errors import MultiTokenError
from multi_token.inference.startup import inference_copy
from multi_token.inputs.collation import pad_right
from multi_token.inputs.plain_text import plain_prompts
from multi_token.loading import hardware, kernels, language_model
from multi_token.loading.builder import DescribedModel
from multi_token.model import MultimodalLM

logger = logging.getLogger(__name__)
_PROMPTS_A_BATCH = 8


@torch.no_grad()
def text_drift(model: DescribedModel) -> dict[str, float] | None:
    """On answers that no run trains on: KL(base || model), and how often their likeliest tokens agree."""
    description = model.describe()
    if not (description.adapter or description.weights_folder or description.lm_changed):
        return {"kl": 0.0, "same_token": 1.0}
    try:
        lm = _base_of(model)
    except MultiTokenError as error:
        logger.warning("Text answers are not compared with the base's, since it cannot be loaded. %s", error)
        return None
    models = MultimodalLM(lm.eval(), model.named_projectors(), model.processor), inference_copy(model)
    prompts = plain_prompts(model.processor, "held_out")
    divergence = same = count = 0.0
    for first in range(0, len(prompts), _PROMPTS_A_BATCH):
        batch = pad_right(prompts[first : first + _PROMPTS_A_BATCH]).to(model.device)
        base, tuned = (side(**batch).logits.float().log_softmax(-1) for side in models)
        divergence += float(functional.kl_div(tuned, base, reduction="sum", log_target=True))
        same += int((base.argmax(-1) == tuned.argmax(-1)).sum())
        count += len(base)
    return {"kl": divergence / count, "same_token": same / count} if count else None


def _base_of(model: DescribedModel) -> PreTrainedModel:
    description = model.describe()
    wrappers = [layer for layer in model.lm.modules() if isinstance(layer, BaseTunerLayer | AuxiliaryTrainingWrapper)]
    is_untouched = not (description.weights_folder or description.lm_changed)
    if model.has_adapter and is_untouched and all(kernels.is_linear(layer) and not layer.merged for layer in wrappers):
        return inference_copy(model).lm.unload()
    plain = replace(description, adapter=None, weights_folder=None, lm_changed=False)
    precision = hardware.for_inference(model.precision.bits, model.device, merge_adapter=True)
    precision = hardware.for_base(precision, config := language_model.read_config(plain))
    stock = language_model.load_base(plain, config, precision, model.device)
    return language_model.finish_lm(language_model.take_lm(stock, plain)[0], plain, precision)
