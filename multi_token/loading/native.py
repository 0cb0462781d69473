"""Native models: transformers' own vision and audio models, taken apart into encoder, projector and LM."""

import inspect
import math
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MULTIMODAL_LM_MAPPING,
    AutoModelForCausalLM,
    AutoProcessor,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
)

from multi_token.errors import MultiTokenError
from multi_token.inputs.collation import pad_left
from multi_token.inputs.conversation import Item, Turn
from multi_token.loading.description import Base, ModelDescription
from multi_token.media.source import Access
from multi_token.modalities import pretrained
from multi_token.modalities.image import load_image_processor
from multi_token.modalities.spliced import Spliced, language_model_path
from multi_token.model import MultimodalLM
from multi_token.settings.modalities import ModalitySpec
from multi_token.settings.text import read_json_object

# For the families whose projector is one of ours, and so can learn: {our layer: its own}.
_SMOL = {"mlps.0.0": "connector.modality_projection.proj"}
PROJECTOR_LAYERS = {
    "idefics3": _SMOL,
    "smolvlm": _SMOL,
    "llava": {"mlps.0.0": "multi_modal_projector.linear_1", "mlps.0.2": "multi_modal_projector.linear_2"},
}
PROJECTOR_MODULES = ["connector", "multi_modal_projector"]
_QUESTION = "What is this?"
_POSITIONS = 4  # The last ones, which have seen all the others.
_EXACT_ERROR, _ROUNDED_ERROR = 2e-3, 0.25  # Of the logits' spread.


def is_native_model(config: PreTrainedConfig) -> bool:
    return type(config) in MODEL_FOR_MULTIMODAL_LM_MAPPING


def is_causal(config: PreTrainedConfig) -> bool:
    return type(config) in MODEL_FOR_CAUSAL_LM_MAPPING and not config.is_encoder_decoder


def beyond_splicing(config: PreTrainedConfig) -> str | None:
    """What the model does with media besides putting embeddings in the place of tokens, as far as can be seen."""
    text_config = config.get_text_config()
    takes = inspect.signature(MODEL_FOR_MULTIMODAL_LM_MAPPING[type(config)].forward).parameters
    if "mrope" in str(getattr(text_config, "rope_parameters", "")) or "mm_token_type_ids" in takes:
        return "it changes positions or attention for media"
    if "token_type_ids" in takes or any("cross_attention" in name or "image_attention" in name for name in takes):
        return "it changes attention for media"
    return None if text_config is not config and is_causal(text_config) else "it holds no plain causal language model"


def split_model(model: PreTrainedModel, modality: str) -> tuple[PreTrainedModel, dict[str, Tensor]]:
    """A stock causal LM that shares the model's text weights, and the weights of the modality's projector."""
    lm = model.get_submodule(language_model_path(model))
    if lm.get_output_embeddings() is None:
        text_model = lm
        with torch.device("meta"):
            lm = AutoModelForCausalLM.from_config(text_model.config)
        setattr(lm, lm.base_model_prefix, text_model)
        lm.set_output_embeddings(model.get_output_embeddings())
        lm.config = text_model.config
    lm.generation_config = model.generation_config
    lm.config.tie_word_embeddings = lm.get_output_embeddings().weight is lm.get_input_embeddings().weight
    if not lm.config.tie_word_embeddings:
        lm.all_tied_weights_keys = {}
    for flag in ("is_loaded_in_4bit", "is_loaded_in_8bit", "is_quantized", "hf_quantizer", "quantization_method"):
        if hasattr(model, flag):
            setattr(lm, flag, getattr(model, flag))
    if (layers := PROJECTOR_LAYERS.get(model.config.model_type)) is None:  # Its encoder gives embeddings already.
        return lm, {f"{modality}.mlps.0.0.weight": torch.eye(lm.config.hidden_size)}
    return lm, {
        f"{modality}.{ours}.{key}": weights
        for ours, theirs in layers.items()
        for key, weights in model.model.get_submodule(theirs).state_dict().items()
    }


def import_native_model(name: str, revision: str | None, config: PreTrainedConfig) -> ModelDescription:
    if reason := beyond_splicing(config):
        raise MultiTokenError(
            f"{name} is a {config.model_type} model, which cannot be imported: {reason}. "
            "Its tower can still be the encoder of another language model."
        )
    tokenizer = pretrained.load_part(AutoTokenizer, name, revision, what="a tokenizer")
    if config.model_type in PROJECTOR_LAYERS:
        settings = _llava_settings(config) if config.model_type == "llava" else _smol_settings(name, revision, config)
        settings = {"builder": "image", "name": "image", "template_part": "image", **settings}
    else:
        settings = _spliced_settings(name, revision)
    unchanged = {"pooling": "none", "normalize_features": False, "scale_tokens": False}
    spec = ModalitySpec.parse({"encoder": name, "revision": revision, **unchanged, **settings})
    processor_template = pretrained.find_file(name, "chat_template.json", revision)
    template = (
        str(read_json_object(processor_template)["chat_template"]) if processor_template else tokenizer.chat_template
    )
    if template and "bos_token" not in template and tokenizer("a").input_ids[0] == tokenizer.bos_token_id:
        template = "{{ bos_token }}" + template  # Its processor leaves that to the tokenizer.
    base = Base(name=name, revision=revision)
    projectors = frozenset({spec.name})
    return ModelDescription(base, (spec,), base_projectors=projectors, chat_template=template, is_import=True)


def _spliced_settings(name: str, revision: str | None) -> dict[str, object]:
    """Our projector starts as the identity, since the model's own is part of its encoder."""
    processor = pretrained.load_part(AutoProcessor, name, revision, what="its processor")
    kind = "image" if hasattr(processor, "image_processor") else "audio"
    if not (token := getattr(processor, f"{kind}_token", None)):
        raise MultiTokenError(f"{name} cannot be imported: its processor has no token that stands for {kind}.")
    return {
        "builder": f"spliced:{kind}",
        "name": "image" if kind == "image" else "speech",
        "template_part": kind,
        "template_token": str(token),
        "projector_layers": 1,
        "projector_bias": False,
    }


def _smol_settings(name: str, revision: str | None, config: PreTrainedConfig) -> dict[str, object]:
    processor = load_image_processor(name, revision)
    tiles_a_side = math.ceil(processor.size["longest_edge"] / processor.max_image_size["longest_edge"])
    return {
        "max_tiles": tiles_a_side**2 if processor.do_image_splitting else 1,
        "projector": "pixel_shuffle",
        "factor": config.scale_factor,
        "projector_layers": 1,
        "projector_bias": False,
        "processor_options": {"do_image_splitting": False},
        "before": "<fake_token_around_image><global-img>",
        "after": "<fake_token_around_image>",
    }


def _llava_settings(config: PreTrainedConfig) -> dict[str, object]:
    one_layer = isinstance(config.vision_feature_layer, int)
    if not one_layer or config.vision_feature_select_strategy != "default" or config.projector_hidden_act != "gelu":
        raise MultiTokenError("Only LLaVA-1.5's layout can be imported: one CLIP layer, no class token, a GELU MLP.")
    layer = config.vision_feature_layer
    # Counted from the front, the last layer is taken before any final norm, as LLaVA takes it.
    layer = config.vision_config.num_hidden_layers if layer == -1 else layer
    return {"layer": layer, "projector_bias": config.multimodal_projector_bias}


@dataclass(frozen=True)
class StockAnswer:
    modality: Spliced
    ids: list[int]
    logits: Tensor


def _trial_item(modality: Spliced) -> object:
    rng = np.random.default_rng(0)
    if modality.media_type == "audio":
        return rng.uniform(-0.3, 0.3, modality.sampling_rate).astype(np.float32), modality.sampling_rate
    return Image.fromarray(rng.integers(0, 256, (96, 128, 3), np.uint8))


@torch.no_grad()
def ask_stock_model(stock: PreTrainedModel, modality: Spliced, chat_template: str) -> StockAnswer:
    processor = modality.processor
    content = [{"type": modality.media_type}, {"type": "text", "text": _QUESTION}]
    messages = [{"role": "user", "content": content}]
    text = processor.tokenizer.apply_chat_template(
        messages, chat_template=chat_template, tokenize=False, add_generation_prompt=True, enable_thinking=False
    )
    inputs = modality.process(text, _trial_item(modality)).to(stock.device, stock.dtype)
    return StockAnswer(modality, inputs["input_ids"][0].tolist(), stock(**inputs).logits[0, -_POSITIONS:].float().cpu())


@torch.no_grad()
def check_import(model: MultimodalLM, expected: StockAnswer, *, exact: bool) -> None:
    modality, settings = expected.modality, expected.modality.settings
    prompt = model.processor.prepare(
        [Turn("user", [Item(settings.name, _trial_item(modality), "trial"), _QUESTION])], Access()
    )
    ids = list(prompt.ids)
    for span in prompt.spans:
        ids[span["start"] : span["start"] + span["length"]] = [modality.token_id] * span["length"]
    refusal = f"{settings.encoder} cannot be imported, since it does more than splice media into its language model"
    if ids != expected.ids:
        raise MultiTokenError(f"{refusal}: its processor gives other tokens than its parts do.")
    logits = model(**pad_left([prompt]).to(model.device)).logits[0, -_POSITIONS:].float().cpu()
    error = float((logits - expected.logits).std() / expected.logits.std())
    if not error <= (_EXACT_ERROR if exact else _ROUNDED_ERROR):
        raise MultiTokenError(f"{refusal}: the logits differ from the stock model's by {error:.2g} of their spread.")
